//! What the binary's code expects of a function that it calls directly.

use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::Survey;
use crate::ir::{FunctionId, SiteKind};
use crate::x86::{self, Effects, Registers};

/// Bytes of arguments on the stack, where no direct call shows a bound.
const USUAL_STACK_BYTES: u64 = 128;
/// A variadic function may get more from one caller than from another, up to this.
const VARIADIC_STACK_BYTES: u64 = 1024;
const MOST_STACK_BYTES: u64 = 1 << 24;

#[derive(Default)]
pub(super) struct Callers {
    /// Whether anything calls it or jumps to it directly.
    pub(super) exist: bool,
    /// The least and the greatest bound on the frames of those that call it.
    frames: Option<(u64, u64)>,
    /// How much of the stack the function itself names, for the callers that cannot be seen.
    own_reach: u64,
    /// The bytes of arguments that the user gave for that case.
    stated: Option<u32>,
}

impl Callers {
    fn of(survey: &Survey, function: FunctionId, stated: Option<u32>) -> Self {
        let parts = survey.units.parts(function);
        let reach = parts
            .map(|it| x86::stack_reach(survey.input.code(it)))
            .max();
        Self {
            own_reach: reach.unwrap_or(0).min(VARIADIC_STACK_BYTES),
            stated,
            ..Self::default()
        }
    }

    /// Of each of `functions`.
    pub(super) fn find(
        survey: &Survey,
        functions: impl Iterator<Item = FunctionId>,
        stated: Option<u32>,
    ) -> BTreeMap<u64, Self> {
        let all = &survey.input.functions;
        let mut found: BTreeMap<u64, Self> = functions
            .map(|id| (all[id].address, Self::of(survey, id, stated)))
            .collect();
        for id in all.ids() {
            let (code, mut frame) = (survey.summaries.decoded(id), None);
            for site in code.sites.iter().filter(|site| site.is_direct()) {
                let (target, is_call) = (site.target(code.address), site.kind == SiteKind::Call);
                let Some(callers) = found.get_mut(&target) else {
                    continue;
                };
                callers.exist |= is_call || target != code.address;
                if is_call {
                    let parts = survey.units.parts(id);
                    let bound = || {
                        parts
                            .map(|it| x86::frame_bound(survey.input.code(it)))
                            .sum()
                    };
                    let frame: u64 = *frame.get_or_insert_with(bound);
                    let (least, most) = callers.frames.unwrap_or((frame, frame));
                    callers.frames = Some((least.min(frame), most.max(frame)));
                }
            }
        }
        found
    }

    /// How much of the stack may hold arguments. They fit in every caller's frame, and much more
    /// must not be read, as the stack may end.
    pub(super) fn stack_bytes(&self) -> u32 {
        let bound = |(least, most): (u64, u64)| most.min(least.max(VARIADIC_STACK_BYTES));
        let bytes = match (self.frames, self.stated) {
            (Some(frames), _) => bound(frames).max(self.own_reach),
            (None, Some(stated)) => stated.into(),
            (None, None) => USUAL_STACK_BYTES.max(self.own_reach),
        };
        bytes.min(MOST_STACK_BYTES) as u32
    }

    /// Whether [`Self::stack_bytes`] rests on no evidence. The function's own code gives none, as
    /// it may reach its arguments through a pointer.
    pub(super) fn is_guess(&self) -> bool {
        self.frames.is_none() && self.stated.is_none()
    }
}

/// GCC lets a caller keep values in whichever registers it has seen the callee leave alone.
/// `None` if it cannot have seen that.
pub(super) fn spared_registers(survey: &Survey, function: FunctionId) -> Option<Registers> {
    let (mut effects, mut seen) = (Effects::default(), BTreeSet::from([function]));
    let mut pending = vec![function];
    while let Some(id) = pending.pop().filter(|_| !effects.is_opaque) {
        effects.add(survey.input.code(id));
        let code = survey.summaries.decoded(id);
        let direct = code.sites.iter().filter(|site| site.is_direct());
        for target in direct.map(|site| site.target(code.address)) {
            let callee = survey.input.functions.containing(target)?;
            pending.extend(seen.insert(callee).then_some(callee));
        }
    }
    effects.spared()
}
