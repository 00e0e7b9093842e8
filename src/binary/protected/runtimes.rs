//! Finds, by name, the parts of a file that must keep their addresses and bytes: code that a
//! language runtime describes in tables of its own, and modules that check a hash of themselves.

use std::ops::Range;

use memchr::memmem;
use rayon::prelude::*;

use crate::binary::{Input, SymbolFacts};

/// Strings in `.rodata` by which the runtimes of OCaml and GHC are known in a stripped program.
/// Their garbage collectors find frame layouts by return addresses.
const SIGNATURES: [&[u8]; 2] = [b"OCAMLRUNPARAM\0", b"\"GHC RTS\""];
/// Symbols that those runtimes define, and that code compiled for them imports. The zero bytes make
/// them match only whole names in a string table.
const IMPORTS: [&[u8]; 4] = [
    b"\0caml_call_gc\0",
    b"\0caml_plugin_header\0",
    b"\0stg_gc_noregs\0",
    b"\0stg_upd_frame_info\0",
];
/// V8 checks its embedded builtins against a hash, and finds them by their offsets.
const V8_PREFIXES: [&[u8]; 2] = [b"Builtins_", b"v8_Default_embedded_blob_code_"];

/// The symbols at the ends of what a FIPS module hashes when it starts: those of BoringCrypto and
/// AWS-LC, of OpenSSL's object module, and of wolfCrypt. Builds may put a prefix before them.
const HASHED_RANGES: [[&[u8]; 2]; 4] = [
    [b"BORINGSSL_bcm_text_start", b"BORINGSSL_bcm_text_end"],
    [b"BORINGSSL_bcm_rodata_start", b"BORINGSSL_bcm_rodata_end"],
    [b"FIPS_text_start", b"FIPS_text_end"],
    [b"wolfCrypt_FIPS_first", b"wolfCrypt_FIPS_last"],
];
/// A file that has such a module has one of these in its string table, which is quick to search.
const HASHED_NAME_PARTS: [&[u8]; 2] = [b"_bcm_text_start\0", b"FIPS_"];

/// The ranges that a FIPS module hashes. In a stripped file this finds none; there the address
/// analysis recognises them by how their ends are used.
pub(crate) fn self_checked(input: &Input) -> Vec<Range<u64>> {
    let table = input.naming_symbols();
    if !HASHED_NAME_PARTS
        .par_iter()
        .any(|it| memmem::find(table.strings, it).is_some())
    {
        return Vec::new();
    }
    let address = |name: &[u8]| {
        let mut symbols = table.symbols.iter().filter(|it| it.names_an_address());
        symbols
            .find(|it| table.name(it).ends_with(name))
            .map(SymbolFacts::value)
    };
    let ranges = HASHED_RANGES
        .iter()
        .filter_map(|[start, end]| Some(address(start)?..address(end)?));
    ranges.filter(|range| !range.is_empty()).collect()
}

/// The code that a language runtime knows by its addresses: all code in a file with OCaml or
/// Haskell in it, or else V8's embedded builtins.
pub(crate) fn foreign_code(input: &Input) -> Vec<Range<u64>> {
    let table = input.naming_symbols();
    let has_name = |text: &[u8]| memmem::find(table.strings, text).is_some();
    let constants = input
        .file
        .section(".rodata")
        .map_or(&[][..], |section| section.data);
    // Only stripped programs are searched, as reading the constants of a large C++ library would
    // cost more than finding its functions.
    let may_be_hidden = input.symbols.symbols.is_empty() && input.file.entry() != 0;
    if IMPORTS.par_iter().any(|name| has_name(name))
        || (may_be_hidden
            && SIGNATURES
                .iter()
                .any(|text| memmem::find(constants, text).is_some()))
    {
        return vec![input.functions.span.clone()];
    }
    if !V8_PREFIXES.par_iter().any(|prefix| has_name(prefix)) {
        return Vec::new();
    }
    let builtins = table.symbols.iter().filter(|symbol| {
        input.functions.is_code(symbol.value())
            && V8_PREFIXES
                .iter()
                .any(|prefix| table.name(symbol).starts_with(prefix))
    });
    let extents =
        builtins.map(|symbol| symbol.value()..symbol.value().saturating_add(symbol.size().max(1)));
    extents
        .reduce(|all, one| all.start.min(one.start)..all.end.max(one.end))
        .into_iter()
        .collect()
}
