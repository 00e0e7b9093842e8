//! Demangling.

use relace_linker::demangle;

#[test]
fn names_of_both_languages_are_demangled_within_a_limit() {
    for (symbol, name) in [
        ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
        ("_RNvCs1234_5crate4main", "crate::main"),
        ("_Z1fv.cold", "f() [clone .cold]"),
        ("_Z1fv@@V1", "f()@@V1"),
        ("_Z1fIiEPT_v", "f<int>()"),
        ("_ZL1fv.__uniq.1038920258242924", "f()"),
        ("_Zebra", "_Zebra"),
    ] {
        assert_eq!(demangle(symbol), name);
    }
    // Each parameter is a pair of the one before.
    let doubling = ('0'..='9')
        .chain('A'..='Z')
        .map(|it| format!("S_IS{it}_S{it}_E"));
    let name = format!("_Z1f1pIiiE{}", String::from_iter(doubling));
    let name = demangle(&name);
    assert!(name.starts_with("f(p<int, int>, p<p<") && name.ends_with("...") && name.len() < 2010);
}
