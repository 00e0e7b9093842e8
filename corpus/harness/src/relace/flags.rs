//! The flags of the jobs that tests and benchmarks share.

use std::path::Path;

/// The layout that users want, given a profile.
pub const BEST_LAYOUT: &[&str] = &[
    "-reorder-blocks=ext-tsp",
    "-reorder-functions=cdsort",
    "-split-functions",
    "-split-all-cold",
    "-split-eh",
];

/// The layout that is most likely to expose a mistake.
pub const WORST_LAYOUT: &[&str] = &[
    "-lite=0",
    "-reorder-blocks=reverse",
    "-split-functions",
    "-split-strategy=all",
    "-split-eh",
    "-trap-old-code",
];

/// Every pass, in BOLT's spelling where it has one.
pub const ALL_PASSES: &[&str] = &[
    "-icf",
    "-indirect-call-promotion=all",
    "-inline-all",
    "-jump-tables=move",
    "-plt=all",
    "-simplify-conditional-tail-calls",
    "-peepholes=all",
    "-shorten-instructions",
    "-keep-nops=0",
    "-loop-inversion-opt",
    "-tail-duplication=moderate",
    "-align-blocks",
    "--pass=spare-branches",
];

/// Every function is rewritten as it stands.
pub const FULL_JOB: &[&str] = &["-lite=0"];

/// New code goes where old code was.
pub const OLD_TEXT: &str = "-use-old-text";

/// Branches reach so little that the linker must add veneers, even to a small program.
pub const TINY_REACH: &str = "--branch-reach=1024";

/// The variable that names an instrumented program's counter file at run time.
pub const PROFILE_VARIABLE: &str = "RELACE_PROFILE";

/// The flags that add counters, which go to the file `counts`.
pub fn instrumenting(counts: &Path) -> Vec<String> {
    let file = format!("-instrumentation-file={}", counts.display());
    vec!["-instrument".into(), file]
}
