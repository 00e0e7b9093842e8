//! What joins the moved functions in an output.

use relace_linker::{BlockId, Label};

use super::reuse::Reuse;
use crate::rewrite::emit::{Patch, RoutineUnwind};
use crate::rewrite::output::Extension;
use crate::rewrite::runtime::StartUp;

/// Each is empty unless it was asked for.
#[derive(Default)]
pub(crate) struct Additions {
    pub(crate) reuse: Reuse,
    pub(crate) start_up: Option<StartUp>,
    pub(crate) graft: Graft,
}

/// What a patch adds to the tables of a rewrite.
#[derive(Default)]
pub(crate) struct Graft {
    /// The records of the objects' `.eh_frame`, in a section that is not placed.
    pub(crate) frames: Vec<BlockId>,
    pub(crate) routine_unwinds: Vec<RoutineUnwind>,
    pub(crate) labels: Vec<Label>,
    pub(crate) extensions: Vec<Extension>,
    /// They overrule others at the same places.
    pub(crate) patches: Vec<Patch>,
}
