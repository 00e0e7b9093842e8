//! Names that Relace gives to things in the files and reports that it writes. The rewriter writes
//! them, and the verifier and other readers look for them, so they are part of the stored format.

/// The section that covers the program headers, if they do not directly follow the ELF header.
pub(crate) const PROGRAM_HEADERS_SECTION: &str = ".relace.phdrs";
/// The section that covers the entries added to `.dynsym` which linkers must not see.
pub(crate) const UNLISTED_SYMBOLS_SECTION: &str = ".relace.dynsym";
/// The section of the counters in an instrumented file.
pub(crate) const COUNTERS_SECTION: &str = ".relace.counters";
/// The section of the routines that Relace adds, which stand for no code of the input.
pub(crate) const INJECTED_CODE_SECTION: &str = ".text.injected";
/// An input section that gives up its name to a new section keeps that name behind this prefix,
/// as it does in BOLT's outputs.
pub(crate) const SUPERSEDED_SECTION_PREFIX: &str = ".bolt.org";

/// The name of a function that has no symbol.
pub(crate) fn made_up_name(address: u64) -> String {
    format!("function_{address:x}")
}

/// Returns the address that a name from [`made_up_name`] stands for.
pub(crate) fn made_up_address(name: &str) -> Option<u64> {
    u64::from_str_radix(name.strip_prefix("function_")?, 16).ok()
}
