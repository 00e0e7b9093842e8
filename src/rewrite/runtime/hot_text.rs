//! `-hot-text`: the program moves its hot code onto huge pages by itself, and is told where that
//! is.

use relace_linker::{EdgeKind, LinkGraph};

use crate::analysis::{PinReason, Survey};
use crate::binary::{BoundField, BoundUse, hot_bound_uses};
use crate::isa::Isa;
use crate::rewrite::config::Config;
use crate::rewrite::emit::{EmittedCode, Patch};
use crate::rewrite::plan::{MoveRequest, Selection};
use crate::rewrite::warning::Warning;

/// The program's uses of `__hot_start` and `__hot_end`. It is empty without `-hot-text`.
#[derive(Default)]
pub(crate) struct HotText(Vec<BoundUse>);

impl HotText {
    /// Finds the uses, and pins the functions that contain one. Such a function then has no copy,
    /// so patching the use at its input address is enough.
    pub(crate) fn find(survey: &Survey, config: &Config, selection: &mut Selection) -> Self {
        if !config.hot_text {
            return Self::default();
        }
        let uses = hot_bound_uses(survey.input).unwrap_or_else(|cause| {
            selection
                .warnings
                .push(Warning::HotBoundsKept(cause.to_string()));
            Vec::new()
        });
        for id in (uses.iter()).filter_map(|it| survey.input.functions.containing(it.place)) {
            for part in survey.units.parts(survey.units.leader(id)) {
                selection.choices[part.index()] = MoveRequest::Pin(PinReason::NamesHotCode);
            }
        }
        Self(uses)
    }

    /// Gives each use its value, once the code is linked. If no code is hot, they keep theirs.
    pub(crate) fn patches(&self, isa: &Isa, code: &EmittedCode, graph: &LinkGraph) -> Vec<Patch> {
        let ranges = code.sections.hot_and_warm().into_iter();
        let ranges = ranges.filter_map(|it| graph.section_range(it).filter(|it| !it.is_empty()));
        let Some(hot) = ranges.reduce(|first, last| first.start..last.end) else {
            return Vec::new();
        };
        let mut patches = Vec::new();
        for it in &self.0 {
            let value = [hot.start, hot.end][it.bound].wrapping_add_signed(it.addend);
            let mut set =
                |offset, kind, value| patches.push(Patch::field(it.place + offset, kind, value));
            match it.field {
                BoundField::Absolute32 => set(0, EdgeKind::Pointer32Signed, value),
                BoundField::Absolute64 => set(0, EdgeKind::Pointer64, value),
                BoundField::Relative => set(0, EdgeKind::Delta32, value),
                // The dynamic relocation becomes a relative one: this sets its `r_info` and
                // `r_addend`.
                BoundField::Relocation => {
                    set(8, EdgeKind::Pointer64, isa.relocations.relative.0.into());
                    set(16, EdgeKind::Pointer64, value);
                }
            }
        }
        patches
    }
}
