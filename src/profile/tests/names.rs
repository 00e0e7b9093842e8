//! Tests how profiles name symbols, and how those names are bound to addresses.

use super::{branches, error_of, fdata_of, global, local, profile};
use crate::binary::Names;
use crate::profile::{BoundSample, NamedProfile, OUTSIDE};

fn names() -> Names<'static> {
    Names::new(vec![
        local("helper", "b.c", 0x300, 0x10),
        local("helper", "dir/a.c", 0x200, 0x10),
        local("helper", "b.c", 0x100, 0x10),
        local("label", "b.c", 0x408, 0),
        local("alias", "b.c", 0x400, 0x20),
        local("unsized", "", 0x500, 0),
        global("main", 0x400, 0x20),
        global("helper", 0x600, 0x10),
        global("old@V1", 0x700, 0x10),
    ])
}

#[test]
fn locals_are_numbered_by_address() {
    let names = names();
    for (name, address) in [
        ("helper", Some(0x600)),
        ("helper/1", Some(0x100)),
        ("helper/2", Some(0x200)),
        ("helper/3", Some(0x300)),
        ("helper/b.c/2", Some(0x300)),
        ("helper/dir/a.c/1", Some(0x200)),
        ("old@V1", Some(0x700)),
        ("helper/0", None),
        ("helper/4", None),
        ("helper/b.c/3", None),
        ("alias", None),
        ("main/1", None),
        ("", None),
    ] {
        assert_eq!(names.address(name.as_bytes()), address, "{name}");
    }
}

#[test]
fn addresses_are_named_by_the_symbol_that_holds_them() {
    let names = names();
    for (address, expected) in [
        (0xff, None),
        (0x20f, Some(("helper/2", 0xf))),
        (0x210, None),
        (0x40c, Some(("main", 0xc))),
        (0x420, None),
        (0x5ff, Some(("unsized/1", 0xff))),
        (OUTSIDE, None),
    ] {
        let expected = expected.map(|(name, offset)| (name.as_bytes().into(), offset));
        assert_eq!(names.location(address), expected, "{address:x}");
    }
}

#[test]
fn patterns_match_whole_names() {
    let matching = |patterns: &[&str]| {
        names().matching(&patterns.iter().map(ToString::to_string).collect::<Vec<_>>())
    };
    assert_eq!(matching(&["helper"]).unwrap(), [0x100, 0x200, 0x300, 0x600]);
    assert_eq!(
        matching(&["helper/2", "ma.*|alias"]).unwrap(),
        [0x200, 0x400]
    );
    assert_eq!(matching(&["helper/b.c/2"]).unwrap(), [0x300]);
    assert!(matching(&["help", "ain"]).unwrap().is_empty());
    assert!(error_of(matching(&["a)(b"])).starts_with("`a)(b` is not a regular expression"));
}

#[test]
fn binding_sorts_sums_and_drops_what_does_not_fit() {
    let bound = profile(
        "1 main 4 1 puts@PLT 0 0 1\n1 main 2 1 helper/1 0 0 2\n1 alias/1 2 1 helper/b.c/1 0 0 4\n\
         0 [unknown] 0 1 unsized/1 80 0 8\n1 main 20 1 main 0 0 16\n1 gone 0 1 main 0 0 32\n\
         0 [unknown] 0 1 puts@PLT 0 0 64\n",
    )
    .bind(&names());
    assert_eq!(
        bound.branches,
        branches(&[(0x402, 0x100, 6), (0x404, OUTSIDE, 1), (OUTSIDE, 0x580, 8)])
    );
    assert_eq!(bound.total_count, 63);
    assert_eq!(
        fdata_of(&NamedProfile::from_bound(
            &bound,
            &names(),
            &Default::default()
        )),
        "1 main 2 1 helper/1 0 0 6\n1 main 4 0 [unknown] 0 0 1\n0 [unknown] 0 1 unsized/1 80 0 8\n"
    );
}

#[test]
fn a_changed_suffix_goes_to_an_unused_symbol_with_room() {
    let names = Names::new(vec![
        global("f.llvm.1", 0x100, 0x80),
        global("f.llvm.2", 0x200, 0x10),
        local("f.llvm.3.cold", "", 0x300, 0x80),
        local("f.llvm.3", "", 0x400, 0x80),
    ]);
    let text =
        "no_lbr\n1 f.llvm.77/1 40 5\n1 f.llvm.1 0 1\n1 f.llvm.77.cold/1 2 3\n1 f.llvm.88 40 9\n";
    let expected =
        [(0x100, 1), (0x302, 3), (0x440, 5)].map(|(address, count)| BoundSample { address, count });
    assert_eq!(profile(text).bind(&names).samples, expected);
}
