//! Answers where a range of the input's code is in the output.
//!
//! The linker's address map translates single addresses, and only those of copied instructions and
//! marked points. DWARF speaks of ranges, which must also take in the bytes that we added, and it
//! describes code that did not move as well. Here block `B` of a function went to a cold fragment,
//! and the jump at the end of `C` was encoded anew:
//!
//! ```text
//! input     old:  [ A | B | C | jmp ]
//!
//! output    old:  [ jmp new ...     ]      Superseded
//!           new:  [ A ]                    Copied
//!                 [ C ]                    Copied
//!                 [ jmp ]                  Replaced
//!           cold: [ B | added jmp ]        Copied, and longer than its input
//! ```
//!
//! [`CodeMap::visit`] cuts an input range into such [`RangeMapping`]s, and the other queries on
//! ranges build on it. An input byte may have several copies, or none if its instruction was
//! deleted. An output byte may stand for several inputs, if identical functions were folded.
//!
//! `new_code` works out which input each new byte stands for, and `old_bodies` what became of the
//! old bytes of the functions that moved.

use std::ops::Range;

use rayon::prelude::*;
use relace_linker::{AddressMap, LinkGraph, Run};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::analysis::Survey;
use crate::binary::Input;
use crate::binary::functions::part_names::Suffix;
use crate::ir::{FunctionId, bits};
use crate::rewrite::emit::Code;
use crate::rewrite::plan::{Fate, Plan, Treatment};
use crate::rewrite::transform::Purpose;

/// Moved code is looked up in a bitmap first, which has a bit for so many bytes of the input.
const GRANULE: u64 = 4096;
/// The address that linkers give to code that they discard. We give it to code that is gone.
const DISCARDED: u64 = 0;
/// How many deleted instructions an address is followed through.
const HOP_LIMIT: usize = 32;

/// A range of new code, and the input bytes that it stands for.
#[derive(Clone, Copy)]
struct Piece {
    input: u64,
    output: u64,
    input_size: u32,
    /// This includes whatever follows without a record in the address map, such as an added jump or
    /// padding.
    output_size: u32,
    /// How far past `input` this range or any earlier one reaches. Inputs may overlap, so their
    /// ends are not sorted, but `input + reach` is, and allows a binary search.
    reach: u32,
    /// Whether the input bytes were copied. If not, they are one instruction, which was encoded
    /// anew or replaced.
    is_copy: bool,
}

impl Piece {
    fn end(&self) -> u64 {
        self.input + u64::from(self.input_size)
    }

    /// The output address for a range that starts or ends at the input's `address`, which must lie
    /// within this range or at its end.
    fn bound(&self, address: u64) -> u64 {
        match address - self.input {
            _ if address == self.end() => self.output + u64::from(self.output_size),
            offset if self.is_copy => self.output + offset,
            // GCC ends a location one byte short of a call's end, to mean "once the call has
            // begun". Any address inside a replaced instruction therefore stays inside it.
            offset => self.output + offset.min(1),
        }
    }
}

/// How the output bytes of a [`RangeMapping`] relate to its input bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// New code that matches the input byte for byte. Any further bytes at its end were added.
    Copied,
    /// New code, all of which stands for the one instruction of the input.
    Replaced,
    /// Code that did not move.
    Unmoved,
    /// An old body that is still there, but only leads to the new one. DWARF does not describe it,
    /// because it has the lower address and lldb would put every breakpoint there.
    Superseded,
    /// An old body that still does part of the function's work. It has lines, but is in no scope:
    /// debuggers break at only one address of a line in each scope, and that must be in the new
    /// body.
    Working,
}

/// What a list of ranges is for. That decides which old bodies of moved functions it includes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extent {
    /// A function, a lexical block or a variable's location, which include no old body.
    Scope,
    /// A compilation unit, which includes the old bodies that have lines.
    Unit,
    /// A symbol, which includes every old body that is still there.
    Symbol,
}

impl Extent {
    fn includes(self, kind: Kind) -> bool {
        match kind {
            Kind::Superseded => self == Self::Symbol,
            Kind::Working => self != Self::Scope,
            _ => true,
        }
    }
}

/// A copy of a basic block of a function that we inlined.
pub(super) struct InlinedBlock {
    /// The input address of the call that the copy replaces.
    pub(super) call: u64,
    /// The block's addresses in the input.
    pub(super) source: Range<u64>,
    /// Where the copy starts.
    pub(super) output: u64,
}

/// Some input bytes, and one place where they are in the output.
#[derive(Clone)]
pub(super) struct Stretch {
    pub(super) input: Range<u64>,
    pub(super) output: Range<u64>,
    pub(super) kind: Kind,
}

/// Translates addresses and ranges of the input's code for debug information.
pub(crate) struct CodeMap<'a> {
    pub(super) input: &'a Input<'a>,
    plan: &'a Plan<'a>,
    map: &'a AddressMap,
    /// Sorted by input address.
    pieces: Vec<Piece>,
    /// The old bodies of moved functions, sorted, each with its kind unless it is reclaimed.
    moved: Vec<(Range<u64>, Option<Kind>)>,
    /// A bit for each page of the code that holds a part of those. Most questions are about code
    /// far from any, and are spared the searches.
    touched_granules: Vec<u64>,
    /// The output address of each guard: the test for the usual target that starts a promoted
    /// indirect call or jump. Sorted.
    guards: Vec<u64>,
    /// Sorted by `source`.
    inlined: Vec<InlinedBlock>,
    /// The output address of every fragment but each function's first, with the suffix of its
    /// symbol. Sorted.
    further: Vec<(u64, Suffix)>,
}

impl<'a> CodeMap<'a> {
    pub(crate) fn new(
        survey: &Survey<'a>,
        plan: &'a Plan,
        map: &'a AddressMap,
        code: &Code,
        graph: &LinkGraph,
    ) -> Self {
        let input = survey.input;
        let fragments = code.ranges(graph).map(|(_, range)| range).collect();
        let filled = code.ranges(graph).filter(|(_, range)| !range.is_empty());
        let mut further = Vec::from_iter(
            filled.filter_map(|(it, range)| Some((range.start, code.suffix(it, 0)?))),
        );
        further.par_sort_unstable_by_key(|it| it.0);
        let (mut guards, mut inlined) = (Vec::new(), Vec::new());
        for (stand_in, output) in code.stand_ins(graph) {
            match &stand_in.purpose {
                Purpose::Guard => guards.push(Run {
                    input: stand_in.input,
                    output,
                    length: 0,
                }),
                Purpose::Inlined { source, .. } => inlined.push(InlinedBlock {
                    call: stand_in.input,
                    source: source.clone(),
                    output,
                }),
            }
        }
        guards.sort_unstable_by_key(|it| it.output);
        inlined.sort_unstable_by_key(|it| (it.source.start, it.output));
        let (pieces, moved) = rayon::join(
            || cut_pieces(input, map, &guards, fragments),
            || list_moved(survey, plan),
        );
        let span = &input.functions.span;
        let mut touched_granules =
            vec![0; bits::words_for(((span.end - span.start) / GRANULE) as usize + 1)];
        for page in moved.iter().flat_map(|it| granules_of(span, &it.0)) {
            bits::set(&mut touched_granules, page);
        }
        Self {
            input,
            plan,
            map,
            touched_granules,
            pieces,
            moved,
            further,
            guards: guards.iter().map(|it| it.output).collect(),
            inlined,
        }
    }

    /// Whether `address` is in the input's code. The addresses that linkers give to discarded code
    /// are not.
    pub(super) fn is_code(&self, address: u64) -> bool {
        self.input.functions.is_code(address)
    }

    fn moved_in(&self, range: &Range<u64>) -> impl Iterator<Item = &(Range<u64>, Option<Kind>)> {
        let moved = if self.is_near_moved(range) {
            &self.moved[..]
        } else {
            &[]
        };
        let first = moved.partition_point(|it| it.0.end <= range.start);
        (moved[first..].iter()).take_while(|it| it.0.start < range.end)
    }

    fn is_near_moved(&self, range: &Range<u64>) -> bool {
        let mut pages = granules_of(&self.input.functions.span, range);
        pages.len() > 16 || pages.any(|page| bits::get(&self.touched_granules, page))
    }

    /// Whether any part of `range` is in a function that moved.
    pub(super) fn has_moved(&self, range: &Range<u64>) -> bool {
        self.is_code(range.start) && self.moved_in(range).next().is_some()
    }

    /// Calls `found` for each new copy of a part of `range`, in order of input address, and then
    /// for each part that is still in its old place.
    pub(super) fn visit(&self, range: &Range<u64>, mut found: impl FnMut(Stretch)) {
        if range.is_empty() || !self.is_code(range.start) {
            return;
        }
        let pieces = if self.is_near_moved(range) {
            &self.pieces[..]
        } else {
            &[]
        };
        let first = pieces.partition_point(|it| it.input + u64::from(it.reach) <= range.start);
        let pieces = (pieces[first..].iter()).take_while(|it| it.input < range.end);
        for piece in pieces.filter(|it| it.end() > range.start) {
            let input = range.start.max(piece.input)..range.end.min(piece.end());
            let output = piece.bound(input.start)..piece.bound(input.end);
            let kind = match piece.is_copy {
                true => Kind::Copied,
                false => Kind::Replaced,
            };
            if !output.is_empty() {
                found(Stretch {
                    input,
                    output,
                    kind,
                });
            }
        }
        let mut stays = |input: Range<u64>, kind| {
            if !input.is_empty() {
                found(Stretch {
                    output: input.clone(),
                    input,
                    kind,
                });
            }
        };
        let mut start = range.start;
        for (body, kind) in self.moved_in(range) {
            stays(start..body.start, Kind::Unmoved);
            if let Some(kind) = *kind {
                stays(start.max(body.start)..range.end.min(body.end), kind);
            }
            start = body.end;
        }
        stays(start..range.end, Kind::Unmoved);
    }

    /// The blocks that we inlined from the input's code in `range`, each with the output range of
    /// its copy.
    pub(super) fn inlined_from(
        &self,
        range: &Range<u64>,
    ) -> impl Iterator<Item = (&InlinedBlock, Range<u64>)> {
        let position = |address| self.inlined.partition_point(|it| it.source.start < address);
        let blocks = self
            .inlined
            .get(position(range.start)..position(range.end))
            .filter(|_| self.is_code(range.start));
        blocks
            .into_iter()
            .flatten()
            .filter(|it| !it.source.is_empty())
            .filter_map(|block| {
                let pieces =
                    &self.pieces[self.pieces.partition_point(|it| it.input < block.call)..];
                let mut pieces = pieces.iter().take_while(|it| it.input == block.call);
                let piece = pieces.find(|it| it.output == block.output)?;
                Some((block, piece.output..piece.bound(piece.end())))
            })
    }

    /// Replaces `outputs` with the output ranges that stand for the input's `ranges`. They are
    /// sorted, and neither overlap nor touch.
    pub(super) fn ranges(
        &self,
        ranges: &[Range<u64>],
        extent: Extent,
        outputs: &mut Vec<Range<u64>>,
    ) {
        outputs.clear();
        for range in ranges {
            self.visit(range, |it| match outputs.last_mut() {
                _ if !extent.includes(it.kind) => {}
                Some(last) if last.end == it.output.start => last.end = it.output.end,
                _ => outputs.push(it.output),
            });
        }
        outputs.sort_unstable_by_key(|range| range.start);
        outputs.dedup_by(|next, last| {
            let joins = next.start <= last.end;
            if joins {
                last.end = last.end.max(next.end);
            }
            joins
        });
    }

    /// As [`Self::ranges`], but the first output range starts where the first of `ranges` is
    /// entered. Debuggers take the start of the first range for the entry of a function or of an
    /// inlined call.
    pub(super) fn ranges_from_entry(
        &self,
        ranges: &[Range<u64>],
        extent: Extent,
        outputs: &mut Vec<Range<u64>>,
    ) {
        self.ranges(ranges, extent, outputs);
        let Some(first) = ranges.iter().find(|range| !range.is_empty()) else {
            return;
        };
        let entry = self.address(first.start);
        if let Some(index) = outputs.iter().position(|range| range.contains(&entry)) {
            let holder = outputs[index].clone();
            outputs[..=index].rotate_right(1);
            if holder.start < entry {
                outputs[0].start = entry;
                outputs.insert(index + 1, holder.start..entry);
            }
        }
    }

    /// Cuts an output range wherever a fragment starts that is not its function's first. Each part
    /// that starts such a fragment comes with the suffix of its symbol.
    pub(super) fn fragments_in(&self, range: &Range<u64>) -> Vec<(Range<u64>, Option<Suffix>)> {
        let position = |address| self.further.partition_point(|it| it.0 < address);
        let (mut parts, mut end) = (Vec::new(), range.end);
        for &(start, suffix) in self.further[position(range.start)..position(range.end)]
            .iter()
            .rev()
        {
            parts.push((start..std::mem::replace(&mut end, start), Some(suffix)));
        }
        parts.extend((range.start < end).then_some((range.start..end, None)));
        parts.reverse();
        parts
    }

    /// What became of the old code at `address`. Returns `None` if nothing can reach it any more.
    pub(super) fn kind_of_old(&self, address: u64) -> Option<Kind> {
        let range = address..address.saturating_add(1);
        let body = self.moved_in(&range).next();
        body.map_or(Some(Kind::Unmoved), |it| it.1)
    }

    /// Where control is in the output when it would have been at the input's `address`. If that
    /// instruction was deleted, this is the place of the one that would have run next. Returns
    /// [`DISCARDED`] if moved code has no such place.
    pub(super) fn address(&self, address: u64) -> u64 {
        let mut next = address;
        for _ in 0..HOP_LIMIT {
            if !self.has_moved(&(next..next.saturating_add(1))) {
                break;
            }
            if let Some(output) = self.map.output(next) {
                return output;
            }
            next = match instruction_at(self.input, next) {
                (_, Some(target)) => target,
                (length, None) => next + length,
            };
        }
        match self.kind_of_old(address) {
            Some(Kind::Unmoved) => address,
            _ => DISCARDED,
        }
    }

    /// Where the call that returned to the input's `address` now returns to. A promoted call has
    /// two copies, of which this picks the one after the guard.
    pub(super) fn return_address(&self, address: u64) -> u64 {
        let last = address.saturating_sub(1);
        let mut found = None;
        self.visit(&(last..address), |it| {
            let end = match it.kind {
                Kind::Replaced if self.is_in_guard(it.output.start) => None,
                Kind::Replaced => Some(it.output.end),
                Kind::Copied | Kind::Unmoved => Some(it.output.start + 1),
                Kind::Superseded | Kind::Working => None,
            };
            found = found.or(end);
        });
        match found {
            Some(end) => end,
            None if self.is_code(last) => DISCARDED,
            None => address,
        }
    }

    /// Whether the mapping of an instruction's last byte, which starts at `start`, lies in a guard.
    /// It starts one byte into its replacement, unless the instruction was only one byte long.
    fn is_in_guard(&self, start: u64) -> bool {
        [start, start - 1]
            .iter()
            .any(|it| self.guards.binary_search(it).is_ok())
    }

    /// A hash of the layout of all new code, which is never zero.
    pub(super) fn fingerprint(&self) -> u64 {
        let hash = |sum, it: &Piece| xxh3_64_with_seed(&it.output.to_le_bytes(), sum ^ it.input);
        self.pieces.iter().fold(0, hash) | 1
    }

    /// The value that a pointer to `address` now has.
    pub(super) fn pointer(&self, address: u64) -> u64 {
        self.plan.pointer_value(address, self.map)
    }
}

/// The numbers of the granules that hold the part of `range` within `code`, counted from the start
/// of `code`.
fn granules_of(code: &Range<u64>, range: &Range<u64>) -> Range<usize> {
    let offset = |address: u64| address.clamp(code.start, code.end) - code.start;
    (offset(range.start) / GRANULE) as usize..(offset(range.end) / GRANULE) as usize + 1
}

/// The length of the input's instruction at `address`, and its target if it is a direct
/// unconditional jump.
fn instruction_at(input: &Input, address: u64) -> (u64, Option<u64>) {
    let holder = input.functions.containing(address);
    let end = holder.map_or(address, |id| input.functions[id].end());
    let bytes = (input.file).bytes_in(address..end.min(address + input.isa.longest_instruction));
    input.isa.decoder.first_instruction(bytes, address)
}

/// Divides all `fragments`, which are output ranges, and returns the parts sorted by input address.
/// `guards` are further points, which the map lacks.
fn cut_pieces(
    input: &Input,
    map: &AddressMap,
    guards: &[Run],
    mut fragments: Vec<Range<u64>>,
) -> Vec<Piece> {
    fragments.par_sort_unstable_by_key(|range| (range.start, range.end));
    let mut records = [map.runs(), guards].concat();
    records.par_sort_unstable_by_key(|it| (it.output, it.length == 0, it.input, it.length));
    records.dedup();
    let mut pieces = Vec::with_capacity(records.len());
    pieces.par_extend(fragments.par_iter().flat_map_iter(|fragment| {
        let position = |address| records.partition_point(|it| it.output < address);
        let records = &records[position(fragment.start)..position(fragment.end)];
        cut_fragment(input, map, records, fragment.end)
    }));
    drop(records);
    pieces.par_sort_unstable_by_key(|it| (it.input, it.output, it.input_size));
    let mut limit = 0;
    for piece in &mut pieces {
        limit = piece.end().max(limit);
        piece.reach = (limit - piece.input) as u32;
    }
    pieces
}

/// Divides one fragment, which ends at `end`. Its `records` are sorted by output address, with runs
/// before points.
fn cut_fragment(input: &Input, map: &AddressMap, records: &[Run], end: u64) -> Vec<Piece> {
    let mut pieces: Vec<Piece> = Vec::new();
    // A point that lies among copied bytes only marks an address, and starts no range.
    let mut copied_until = 0;
    // The ranges from this index on still run to the end of the fragment. The next range ends them.
    let mut first_open = 0;
    for group in records.chunk_by(|a, b| a.output == b.output) {
        let output = group[0].output;
        let before = pieces.len();
        for record in group {
            let is_copy = record.length > 0;
            let mut input_size = record.length;
            copied_until = copied_until.max(output + u64::from(record.length));
            if !is_copy {
                if output < copied_until {
                    continue;
                }
                let (length, jump) = instruction_at(input, record.input);
                // The linker deleted this jump to the next fragment, whose first byte this is.
                let leads_here = jump.is_some_and(|to| map.output(to) == Some(output));
                if leads_here && group.len() > 1 {
                    continue;
                }
                input_size = length as u32;
            }
            pieces.push(Piece {
                input: record.input,
                output,
                input_size,
                output_size: (end - output) as u32,
                reach: 0,
                is_copy,
            });
        }
        if pieces.len() > before {
            for piece in &mut pieces[first_open..before] {
                let copied = if piece.is_copy { piece.input_size } else { 0 };
                piece.output_size = copied.max((output - piece.output) as u32);
            }
            first_open = before;
        }
    }
    pieces
}

/// Lists the old bodies of moved functions, in order. The padding after a body goes with it, and so
/// does the padding before a reclaimed one, as new code may be written there too.
fn list_moved(survey: &Survey, plan: &Plan) -> Vec<(Range<u64>, Option<Kind>)> {
    let (input, functions) = (survey.input, &survey.input.functions);
    let mut moved: Vec<(Range<u64>, Option<Kind>)> = Vec::new();
    let mut previous_end = functions.span.start;
    for id in functions.ids() {
        let Range { start, end } = functions[id].range();
        let floor = std::mem::replace(&mut previous_end, end);
        if !plan.fate(id).is_moved() {
            continue;
        }
        let (before, after) =
            (functions.gaps).split_at(functions.gaps.partition_point(|gap| gap.end <= start));
        let next = functions
            .at_or_after(end)
            .map_or(functions.span.end, |id| functions[id].address);
        let end = after
            .first()
            .map_or(next, |gap| gap.start.clamp(end, next.max(end)));
        if plan.fate(id) == Fate::Reclaimed {
            let start = before.last().map_or(floor, |gap| gap.end.max(floor));
            push_body(&mut moved, start..end, None);
            continue;
        }
        let mut rest = start..end;
        if plan.treatment(id).contains(Treatment::SHARES_WORK) {
            for jump in forwarding_jumps(input, plan, id, survey.units.leader(id)) {
                push_body(&mut moved, rest.start..jump.start, Some(Kind::Working));
                push_body(&mut moved, jump.clone(), Some(Kind::Superseded));
                rest.start = jump.end;
            }
            push_body(&mut moved, rest, Some(Kind::Working));
        } else {
            push_body(&mut moved, rest, Some(Kind::Superseded));
        }
    }
    moved
}

/// Appends a range, or extends the last one if they touch and are of the same kind. Where two kinds
/// overlap, the new range wins.
fn push_body(moved: &mut Vec<(Range<u64>, Option<Kind>)>, range: Range<u64>, kind: Option<Kind>) {
    match moved.last_mut() {
        _ if range.is_empty() => {}
        Some(last) if last.0.end >= range.start && last.1 == kind => last.0.end = range.end,
        last => {
            if let Some(last) = last {
                last.0.end = last.0.end.min(range.start);
            }
            moved.push((range, kind));
        }
    }
}

/// The jumps to the new body that were written over the old body of `id`, in order, each with any
/// `endbr64` before it. They must have no lines: a breakpoint at the start of one would fire twice,
/// and a breakpoint inside one would corrupt it.
fn forwarding_jumps(
    input: &Input,
    plan: &Plan,
    id: FunctionId,
    leader: FunctionId,
) -> Vec<Range<u64>> {
    let (treatment, body) = (plan.treatment(id), input.functions[id].range());
    let entry = (treatment.contains(Treatment::FORWARD_ENTRY)).then_some(body.start);
    let findings = plan
        .findings(leader)
        .filter(|_| treatment.contains(Treatment::FORWARD_LABELS));
    let labels = findings
        .iter()
        .flat_map(|it| it.roomy_labels.iter().copied());
    let jump_at = |start: u64| {
        start
            ..start
                + input
                    .isa
                    .forwarder_end(input.file.bytes_in(start..body.end))
    };
    entry
        .into_iter()
        .chain(labels.filter(|it| body.contains(it)))
        .map(jump_at)
        .collect()
}
