//! Finds the outside programs that tests need.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;

/// Debian's folder for the LLVM release that `make test` installs. Its tools have no version suffix.
const LLVM_TOOLS: &str = "/usr/lib/llvm-22/bin";

/// The `PATH` of every command that a test starts.
pub fn search_path() -> OsString {
    let mut path = OsString::from(LLVM_TOOLS);
    path.push(":");
    path.push(env::var_os("PATH").unwrap_or_default());
    path
}

/// The same, with `folder` in front.
pub fn search_path_after(folder: &Path) -> OsString {
    [folder.into(), search_path()].join(OsStr::new(":"))
}

/// Why a test that needs `tools` cannot run here, if it cannot.
///
/// When `CI` is set there is never an excuse: the test runs, and fails on the missing tool.
pub fn excuse<'a>(tools: impl IntoIterator<Item = &'a str>) -> Option<String> {
    if env::var_os("CI").is_some() {
        return None;
    }
    let missing = |tool: &&str| which::which_in(tool, Some(search_path()), ".").is_err();
    let tool = tools.into_iter().find(missing)?;
    Some(format!("{tool} is not installed (`make test` installs it)"))
}
