//! Refuses an output whose parts lie too far apart for 32-bit distances.

use anyhow::{Result, ensure};
use relace_linker::{EdgeProblem, LinkError};

use crate::binary::Input;

const TOO_FAR: &str = "with the new code, which comes last, it would span 2 GiB or more, beyond the reach of 32-bit distances";

/// New code and tables up to `end` must reach all of the old code.
pub(crate) fn check_reach(input: &Input, end: u64) -> Result<()> {
    ensure!(
        end.saturating_sub(input.functions.span.start) < 1 << 31,
        TOO_FAR
    );
    Ok(())
}

/// Data below the code, and 32-bit addresses, show only when their fields are written.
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
