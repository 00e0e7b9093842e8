//! Copies small functions that have no frame into their callers.
//!
//! Such a function never looks at the stack, so its instructions do the same without a return
//! address. A tail call in it becomes a call, which leaves the stack as the two together did. To
//! unwinders the copy is the call that it replaces. Debuggers are told where it is, so that
//! breakpoints in the callee fire there too.

use std::ops::Range;

use bumpalo::Bump;
use bumpalo::collections::Vec as ArenaVec;
use hashbrown::{HashMap, HashSet};

use super::bypass_plt::Detours;
use crate::analysis::Survey;
use crate::binary::{Function, Input, SymbolFacts};
use crate::ir::{Block, Body, Destination, Exit, FunctionId, SiteKind, Snippet, SnippetField};
use crate::isa::{AddressField, CallOrJump, Isa};
use crate::profile::Heat;
use crate::rewrite::plan::Plan;
use crate::rewrite::transform::draft::share;
use crate::rewrite::transform::{Draft, Purpose, StandIn};

/// The largest function that is looked at. Offsets in a snippet take one byte.
const SIZE_LIMIT: u32 = 240;
/// So many bytes cost hardly more than the call.
const TINY: u32 = 16;
/// At a hot call, so many bytes may run.
const SMALL: u32 = 96;
/// A call is hot if it has one in so many of the profile's counts.
const HOT_SHARE: u64 = 200_000;

/// Limits inlining to the copies that a debugger can be told of.
#[derive(Default)]
pub(crate) struct Visibility {
    was_asked_for: bool,
    /// If set, these are the only named functions that may be copied: the exported ones. Copies may
    /// be named in a section that `strip` keeps, which unasked must give no other name away.
    public: Option<HashSet<u64>>,
    /// Whether a separate file may hold the lines of any function.
    may_have_debug_file: bool,
}

impl Visibility {
    pub(crate) fn of(input: &Input, was_asked_for: bool) -> Self {
        let exported = || {
            input
                .dynamic_symbols
                .symbols
                .iter()
                .map(|it| it.value())
                .collect()
        };
        let is_stripped = input.symbols.symbols.is_empty();
        Self {
            was_asked_for,
            public: (!was_asked_for && !is_stripped).then(exported),
            may_have_debug_file: is_stripped || input.file.has_debug_link(),
        }
    }

    /// A copy has no frame and no variables of its own, so code with DWARF is not copied unasked.
    fn allows(&self, function: &Function, is_described: bool) -> bool {
        let is_public = |public: &HashSet<u64>| {
            function.symbol().is_none() || public.contains(&function.address)
        };
        (self.was_asked_for || !is_described) && self.public.as_ref().is_none_or(is_public)
    }
}

pub(crate) struct Inliner<'a> {
    pub(crate) survey: &'a Survey<'a>,
    pub(crate) plan: &'a Plan<'a>,
    pub(crate) heat: Option<&'a Heat>,
    pub(crate) detours: Option<&'a Detours<'a>>,
    pub(crate) visibility: &'a Visibility,
}

impl<'a> Inliner<'a> {
    /// Returns how many calls went.
    pub(crate) fn inline(&self, draft: &mut Draft<'a>) -> u64 {
        let mut changes = 0;
        let mut hottest = None;
        for &(mut index) in draft.live() {
            if !draft.may_matter(index) {
                continue;
            }
            for site in draft.body.sites(&draft.block(index)) {
                let (address, target) = draft.locate(index, site);
                if site.kind == SiteKind::Call
                    && let Some(callee) = self.callee(draft.arena, target, draft.count(index))
                    // gdb breaks at only one address of a line in each scope.
                    && (!self.may_have_lines(callee.body.parts[0].id) || hottest.get_or_insert_with(|| hottest_calls(draft)).get(&target).is_some_and(|it| it.1 == address))
                {
                    let call = draft.cut(index, address);
                    let rest = draft.cut(call, address + u64::from(site.length));
                    draft.block_mut(call).roles = Default::default();
                    self.splice(draft, &callee, index, rest);
                    (index, changes) = (rest, changes + 1);
                }
            }
        }
        changes
    }

    fn may_have_lines(&self, id: FunctionId) -> bool {
        self.visibility.may_have_debug_file || self.plan.is_described(id)
    }

    /// The function at `address`, if it can be copied and that is worth it for `count` calls.
    fn callee(&self, arena: &'a Bump, address: u64, count: u64) -> Option<Draft<'a>> {
        let isa = self.survey.input.isa;
        let Self {
            survey, plan, heat, ..
        } = *self;
        let id = survey.input.functions.starting_at(address)?;
        let function = &survey.input.functions[id];
        let is_simple = function.size <= SIZE_LIMIT
            && self.visibility.allows(function, plan.is_described(id))
            && plan.is_self_contained(survey, id)
            && !survey.is_probed(id)
            && survey.summaries.decoded(id).sites.iter().all(|site| {
                use SiteKind::{Access, Address, Branch, Constant, Field, Jump, Padding, Return};
                matches!(
                    site.kind,
                    Jump | Branch(_) | Return | Padding | Access | Address | Field(_) | Constant
                )
            });
        is_simple.then_some(())?;
        let body = survey.lift(arena, id, &[]);
        let counts = heat.map(|heat| heat.counts(arena, &body));
        let callee = Draft::new(isa, arena, body, counts, None);
        let (mut running, mut is_empty) = (0, true);
        for (index, block) in callee.body.live_blocks() {
            let bytes = straight_part(isa, &callee.body, block)?;
            is_empty &= bytes.len() == isa.decoder.nop_length(bytes) && block.exit == Exit::Return;
            running += if index == 0 || callee.may_matter(index) {
                block.size + 2
            } else {
                0
            };
        }
        let is_hot = heat.is_some_and(|heat| count >= heat.usage.used_count / HOT_SHARE);
        let is_worthwhile = if is_hot {
            running <= SMALL
        } else {
            function.size <= TINY
        };
        // An empty function is there for a debugger to stop at.
        let is_plain = |(_, block)| {
            straight_part(isa, &callee.body, block)
                .is_some_and(|it| isa.semantics.ignores_the_stack(it))
        };
        (is_worthwhile && !is_empty && callee.body.live_blocks().all(is_plain)).then_some(callee)
    }

    /// Puts the blocks of `callee` between `before` and `rest`.
    fn splice(&self, draft: &mut Draft<'a>, callee: &Draft<'a>, before: u32, rest: u32) {
        let isa = draft.isa;
        let (arena, calls) = (draft.arena, draft.count(before));
        let live = callee.live();
        let first = draft.body.blocks.len() as u32;
        let scaled =
            |count| share(count, calls, callee.count(0)).max(u64::from(count > 0 && calls > 0));
        let returned = Destination::inside(rest);
        for &index in live {
            let snippet = snippet_of(isa, arena, &callee.body, &callee.block(index));
            let count = if index == 0 {
                calls
            } else {
                scaled(callee.count(index))
            };
            let copy = draft.add_stand_in(before, snippet, returned, count);
            let purpose = Purpose::Inlined {
                callee: callee.body.parts[0].id,
                source: source_of(isa, &callee.block(index), snippet, &callee.body),
                is_entry: index == 0,
            };
            let input = draft.block(before).end();
            draft.stand_ins.push((copy, StandIn { input, purpose }));
        }
        for (copy, &index) in (first..).zip(live) {
            let (block, exits) = (callee.block(index), callee.exits(index).map(scaled));
            let mut translate = |to: Destination, count| match to.block() {
                Some(to) => Destination::inside(first + live.partition_point(|&it| it < to) as u32),
                None => {
                    let target = callee.body.branch_target(to);
                    let shortcut = self
                        .detours
                        .and_then(|it| it.past_stub(arena, CallOrJump::Call, target));
                    let call = shortcut.unwrap_or_else(|| {
                        isa.encoder.transfer_to(arena, CallOrJump::Call, target)
                    });
                    Destination::inside(draft.add_stand_in(before, call, returned, count))
                }
            };
            let count = exits[0]
                .max(exits[1])
                .max(if index == 0 { calls } else { 0 });
            match block.exit {
                Exit::Branch(_) => {
                    let (taken, next) = (
                        translate(block.taken, exits[0]),
                        translate(block.next, exits[1]),
                    );
                    *draft.block_mut(copy) = Block {
                        taken,
                        next,
                        exit: block.exit,
                        ..draft.block(copy)
                    };
                    draft.set_counts(copy, draft.count(copy), exits);
                }
                Exit::Jump => draft.block_mut(copy).taken = translate(block.taken, count),
                Exit::Fall => draft.block_mut(copy).taken = translate(block.next, count),
                _ => {}
            }
        }
        draft.block_mut(before).next = Destination::inside(first);
    }
}

/// For each callee, the count and the address of its most frequent call.
fn hottest_calls(draft: &Draft) -> HashMap<u64, (u64, u64)> {
    let mut hottest = HashMap::new();
    for (index, block) in draft.body.live_blocks().filter(|it| draft.may_matter(it.0)) {
        let calls = draft
            .body
            .sites(block)
            .iter()
            .filter(|it| it.kind == SiteKind::Call);
        for (address, target) in calls.map(|site| draft.locate(index, site)) {
            let call = (draft.count(index), address);
            let best = hottest.entry(target).or_insert(call);
            *best = call.max(*best);
        }
    }
    hottest
}

/// The callee's code that `snippet` stands for, with the first byte of a closing branch.
fn source_of(isa: &Isa, block: &Block, snippet: Snippet, body: &Body) -> Range<u64> {
    let start = block.address + isa.decoder.target_marker_size(body.bytes(block));
    let branches = matches!(block.exit, Exit::Branch(_) | Exit::Jump);
    start..start + snippet.bytes.len() as u64 + u64::from(branches)
}

/// A block's bytes without `endbr64` and the return. `None` if it ends in a way that cannot be copied.
fn straight_part<'a>(isa: &Isa, body: &Body<'a>, block: &Block) -> Option<&'a [u8]> {
    let bytes = body.bytes(block);
    let end = match block.exit {
        Exit::Return => {
            let end = bytes.len() - usize::from(body.sites(block).last()?.length);
            isa.semantics
                .is_plain_return(&bytes[end..])
                .then_some(end)?
        }
        Exit::Jump => bytes.len(),
        _ if block.next == Destination::NOWHERE => return None,
        Exit::Branch(condition) => condition.inverse().map(|_| bytes.len())?,
        _ => bytes.len(),
    };
    Some(&bytes[isa.decoder.target_marker_size(bytes) as usize..end])
}

fn snippet_of<'a>(isa: &Isa, arena: &'a Bump, body: &Body<'a>, block: &Block) -> Snippet<'a> {
    let code = &body.part_of(block).code;
    let start = block.address - code.address + isa.decoder.target_marker_size(body.bytes(block));
    let fields = body.sites(block).iter().filter_map(|site| {
        let target = site.target(code.address);
        let AddressField {
            offset,
            kind,
            addend,
        } = isa
            .encoder
            .site_field(site, &code.bytes[site.offset as usize..], target);
        let aim = site.aim(target)?;
        let offset = (site.offset - start as u32) as u8 + offset;
        Some(SnippetField {
            offset,
            kind,
            aim,
            addend,
        })
    });
    Snippet {
        bytes: straight_part(isa, body, block).unwrap_or_default(),
        fields: ArenaVec::from_iter_in(fields, arena).into_bump_slice(),
        depths: &[],
    }
}
