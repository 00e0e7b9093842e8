//! Refuses an output whose parts lie too far apart for 32-bit displacements.

use anyhow::{Result, ensure};
use relace_linker::{EdgeProblem, LinkError};

use crate::binary::Input;

const TOO_FAR: &str = "with the new code, which comes last, it would span 2 GiB or more, beyond the reach of 32-bit distances";

/// Fails unless new code and tables that end at the address `end` can reach all of the old code.
pub(crate) fn check_reach(input: &Input, end: u64) -> Result<()> {
    ensure!(
        end.saturating_sub(input.functions.span.start) < 1 << 31,
        TOO_FAR
    );
    Ok(())
}

/// Adds the likely cause to the error for a 32-bit field that overflowed. [`check_reach`] does not
/// foresee references to data below the code, or 32-bit absolute addresses; those fail only when
/// the linker writes them.
pub(super) fn explain(error: LinkError) -> anyhow::Error {
    match &error {
        LinkError::Edge(edge)
            if edge.kind.width() == 4 && matches!(edge.problem, EdgeProblem::Overflow(_)) =>
        {
            anyhow::Error::from(error).context(TOO_FAR)
        }
        _ => error.into(),
    }
}
