//! Copies small functions that have no frame into their callers.
//!
//! A function that never uses the stack pointer does the same work without a return address on the
//! stack. So each of its blocks can become a snippet in the caller, with `ret` turned into a jump
//! to the code after the call:
//!
//! ```text
//! caller:  call f          f:  test %rdi, %rdi             caller:  test %rdi, %rdi
//!          ...                 jne  g            becomes            je   1f
//!                              ret                                  call g
//!                                                               1:  ...
//! ```
//!
//! A tail call in the callee becomes a call, which leaves the stack as the original call and the
//! jump did together. To unwinders the copy is the call that it replaces. Debuggers are told where
//! it is, so that breakpoints in the callee fire there too.

use std::ops::Range;

use bumpalo::Bump;
use bumpalo::collections::Vec as ArenaVec;
use hashbrown::{HashMap, HashSet};

use super::bypass_plt::PltBypass;
use crate::analysis::Survey;
use crate::binary::{Function, Input, SymbolFacts};
use crate::ir::{
    Block, BlockIndex, Body, Destination, Exit, FunctionId, SiteKind, Snippet, SnippetField,
};
use crate::isa::{AddressField, CallOrJump, Isa};
use crate::profile::Heat;
use crate::rewrite::plan::Plan;
use crate::rewrite::transform::draft::scale_count;
use crate::rewrite::transform::{AddedCode, AddedCodeKind, Draft};

/// The largest function that is considered, as an offset in a snippet must fit in one byte.
const SIZE_LIMIT: u32 = 240;
/// A function of this size is inlined at any call, as the copy costs hardly more than the call did.
const TINY_SIZE: u32 = 16;
/// At a hot call, a function is inlined if its blocks that ran have at most this many bytes.
const HOT_SIZE_LIMIT: u32 = 96;
/// A call is hot if its count is at least the profile's total divided by this.
const HOT_SHARE: u64 = 200_000;

/// Limits inlining to the copies that a debugger can be told of.
#[derive(Default)]
pub(crate) struct InliningLimits {
    /// Whether the user turned inlining on, as opposed to its running by default.
    was_asked_for: bool,
    /// If set, a function with a name is copied only if its address is among these, the exported
    /// ones. The names of copies may go into `.gnu_debugdata`, which `strip` keeps, and by default
    /// that must not reveal a name which stripping would have removed.
    public: Option<HashSet<u64>>,
    /// Whether a separate debug file may exist, which could have line numbers for any function.
    may_have_debug_file: bool,
}

impl InliningLimits {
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

    /// Whether `function` may be copied. `is_described` says that the input has DWARF for it. A
    /// debugger shows no frame and no variables for a copy, so such a function is copied only on
    /// request.
    fn allows(&self, function: &Function, is_described: bool) -> bool {
        let is_public = |public: &HashSet<u64>| {
            function.symbol().is_none() || public.contains(&function.address)
        };
        (self.was_asked_for || !is_described) && self.public.as_ref().is_none_or(is_public)
    }
}

/// The pass, with what it reads of the whole program.
pub(crate) struct Inliner<'a> {
    pub(crate) survey: &'a Survey<'a>,
    pub(crate) plan: &'a Plan<'a>,
    pub(crate) heat: Option<&'a Heat>,
    pub(crate) plt_bypass: Option<&'a PltBypass<'a>>,
    pub(crate) limits: &'a InliningLimits,
}

impl<'a> Inliner<'a> {
    /// Returns how many calls were inlined.
    pub(crate) fn inline(&self, draft: &mut Draft<'a>) -> u64 {
        let mut changes = 0;
        // gdb breaks at only one address of a line in each scope. So a callee that may have line
        // numbers is copied only once into each caller, at its hottest call.
        let mut hottest = None;
        for &(mut index) in draft.live_blocks() {
            if !draft.may_have_run(index) {
                continue;
            }
            for site in draft.body.sites(&draft.block(index)) {
                let (address, target) = draft.site_addresses(index, site);
                if site.kind == SiteKind::Call
                    && let Some(callee) = self.lift_callee(draft.arena, target, draft.count(index))
                    && (!self.may_have_lines(callee.body.parts[0].id)
                        || (hottest
                            .get_or_insert_with(|| hottest_calls(draft))
                            .get(&target))
                        .is_some_and(|it| it.address == address))
                {
                    // The call gets a block of its own, which is then made dead.
                    let call = draft.split_block(index, address);
                    let rest = draft.split_block(call, address + u64::from(site.length));
                    draft.block_mut(call).roles = Default::default();
                    self.splice(draft, &callee, index, rest);
                    (index, changes) = (rest, changes + 1);
                }
            }
        }
        changes
    }

    fn may_have_lines(&self, id: FunctionId) -> bool {
        self.limits.may_have_debug_file || self.plan.is_described(id)
    }

    /// The blocks of the function at `address`, if it can be copied and that is worth it for
    /// `count` calls.
    fn lift_callee(&self, arena: &'a Bump, address: u64, count: u64) -> Option<Draft<'a>> {
        let isa = self.survey.input.isa;
        let Self {
            survey, plan, heat, ..
        } = *self;
        let id = survey.input.functions.starting_at(address)?;
        let function = &survey.input.functions[id];
        let is_simple = function.size <= SIZE_LIMIT
            && self.limits.allows(function, plan.is_described(id))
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
        // Each block is counted with a short closing branch.
        let (mut running_size, mut is_empty) = (0, true);
        for (index, block) in callee.body.live_blocks() {
            let bytes = copyable_bytes(isa, &callee.body, block)?;
            is_empty &= bytes.len() == isa.decoder.nop_length(bytes) && block.exit == Exit::Return;
            if index == BlockIndex::FIRST || callee.may_have_run(index) {
                running_size += block.size + 2;
            }
        }
        let is_hot = heat.is_some_and(|heat| count >= heat.usage.used_count / HOT_SHARE);
        let is_worthwhile = if is_hot {
            running_size <= HOT_SIZE_LIMIT
        } else {
            function.size <= TINY_SIZE
        };
        let ignores_the_stack = |(_, block)| {
            copyable_bytes(isa, &callee.body, block)
                .is_some_and(|it| isa.semantics.ignores_the_stack(it))
        };
        // A function that does nothing is usually there for a debugger to stop at, so its calls
        // stay.
        (is_worthwhile && !is_empty && callee.body.live_blocks().all(ignores_the_stack))
            .then_some(callee)
    }

    /// Puts a copy of the blocks of `callee` between `before`, which ends where the call was, and
    /// `rest`.
    fn splice(
        &self,
        draft: &mut Draft<'a>,
        callee: &Draft<'a>,
        before: BlockIndex,
        rest: BlockIndex,
    ) {
        let isa = draft.isa;
        let (arena, calls) = (draft.arena, draft.count(before));
        let live = callee.live_blocks();
        let first = draft.body.blocks.len() as u32;
        // The callee's counts are for all its callers. A block that ran at all must not look cold
        // here.
        let entered = callee.count(BlockIndex::FIRST);
        let scaled =
            |count| scale_count(count, calls, entered).max(u64::from(count > 0 && calls > 0));
        let returned = Destination::inside(rest);
        // First add every block, as if it returned.
        for &index in live {
            let snippet = snippet_of(isa, arena, &callee.body, &callee.block(index));
            let count = match index {
                BlockIndex::FIRST => calls,
                _ => scaled(callee.count(index)),
            };
            let copy = draft.add_snippet_block(before, snippet, returned, count);
            let kind = AddedCodeKind::Inlined {
                callee: callee.body.parts[0].id,
                source: source_of(isa, &callee.block(index), snippet, &callee.body),
                is_entry: index == BlockIndex::FIRST,
            };
            let input = draft.block(before).end();
            draft.added_code.push((copy, AddedCode { input, kind }));
        }
        // Then give each its real successors. One outside the callee is a tail call, and gets a
        // block that calls it.
        for (copy, &index) in (first..).map(BlockIndex).zip(live) {
            let (block, exits) = (callee.block(index), callee.exits(index).map(scaled));
            let mut translate = |to: Destination, count| match to.block() {
                Some(to) => Destination::inside(BlockIndex(
                    first + live.partition_point(|&it| it < to) as u32,
                )),
                None => {
                    let target = callee.body.branch_target(to);
                    let shortcut = self
                        .plt_bypass
                        .and_then(|it| it.skip_plt(arena, CallOrJump::Call, target));
                    let call = shortcut.unwrap_or_else(|| {
                        isa.encoder.transfer_to(arena, CallOrJump::Call, target)
                    });
                    Destination::inside(draft.add_snippet_block(before, call, returned, count))
                }
            };
            let least = if index == BlockIndex::FIRST { calls } else { 0 };
            let count = exits.taken.max(exits.next).max(least);
            match block.exit {
                Exit::Branch(_) => {
                    let [taken, next] = exits.edges(&block).map(|(to, count)| translate(to, count));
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
        draft.block_mut(before).next = Destination::inside(BlockIndex(first));
    }
}

/// A call instruction. Of two, the one that ran more often is the greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct RankedCall {
    count: u64,
    address: u64,
}

/// The most frequent call to each callee, by the callee's address.
fn hottest_calls(draft: &Draft) -> HashMap<u64, RankedCall> {
    let mut hottest = HashMap::new();
    for (index, block) in draft
        .body
        .live_blocks()
        .filter(|it| draft.may_have_run(it.0))
    {
        let calls = draft
            .body
            .sites(block)
            .iter()
            .filter(|it| it.kind == SiteKind::Call);
        for (address, target) in calls.map(|site| draft.site_addresses(index, site)) {
            let call = RankedCall {
                count: draft.count(index),
                address,
            };
            let best = hottest.entry(target).or_insert(call);
            *best = call.max(*best);
        }
    }
    hottest
}

/// The input addresses of the callee's code that `snippet` copies. The first byte of a closing
/// branch is included, so that a breakpoint on the branch has a place in the copy.
fn source_of(isa: &Isa, block: &Block, snippet: Snippet, body: &Body) -> Range<u64> {
    let start = block.address + isa.decoder.target_marker_size(body.bytes(block));
    let branches = matches!(block.exit, Exit::Branch(_) | Exit::Jump);
    start..start + snippet.bytes.len() as u64 + u64::from(branches)
}

/// A block's bytes without its return. No indirect branch can reach an inlined copy, so its
/// `endbr64` is dropped too. `None` if the block ends in a way that cannot be copied.
fn copyable_bytes<'a>(isa: &Isa, body: &Body<'a>, block: &Block) -> Option<&'a [u8]> {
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

/// The copy of one of the callee's blocks, with a field for each address in it.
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
        bytes: copyable_bytes(isa, body, block).unwrap_or_default(),
        fields: ArenaVec::from_iter_in(fields, arena).into_bump_slice(),
        depths: &[],
    }
}
