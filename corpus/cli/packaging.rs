//! The output survives the tools that packagers run, for every kind of file and every linker.

use anyhow::{Context, Result, ensure};
use relace_harness::process::{command, succeed};
use relace_harness::relace::{OLD_TEXT, WORST_LAYOUT};

use crate::support::{Case, with_program};

const TOOLS: &[&str] = &[
    "eu-strip",
    "llvm-objcopy",
    "llvm-strip",
    "objcopy",
    "patchelf",
    "readelf",
    "strip",
];

/// Shell commands that edit the file `$1`.
const EDITS: &[&str] = &[
    "strip $1",
    "strip --strip-debug $1",
    "strip --strip-unneeded --remove-section=.comment $1",
    "objcopy $1",
    "objcopy --only-keep-debug $1 $1.debug && objcopy --strip-all --add-gnu-debuglink=$1.debug $1",
    "llvm-strip $1",
    "llvm-objcopy $1",
    "eu-strip $1",
    "eu-strip -f $1.debug $1",
];

/// Edits that need a `.dynamic` section. The path is too long for the old string table.
const DYNAMIC_EDITS: &[&str] = &[
    "patchelf --set-rpath /$(printf %020d 0) $1",
    "patchelf --set-rpath /$(printf %05000d 0) $1",
    "strip $1 && patchelf --set-rpath /$(printf %05000d 0) $1",
];

fn survives_packaging(build: &str) -> Result<()> {
    with_program(&format!("file_kinds::{build}"), TOOLS, |case| {
        // In the second, the new tables are small enough to take the place of the old.
        survives_tools(case, build, WORST_LAYOUT)?;
        survives_tools(case, build, &[OLD_TEXT]).context(OLD_TEXT)
    })
}

fn survives_tools(case: &Case, build: &str, flags: &[&str]) -> Result<()> {
    for file in &case.built.files {
        let output = case.folder.join(file);
        let input = case.built.folder.join(file);
        case.relace.rewrite(&input, &output, flags)?;
        let readelf = succeed(command("readelf").args(["--all", "--wide"]).arg(output))?;
        let complaints = String::from_utf8(readelf.stderr)?;
        ensure!(complaints.is_empty(), "{file}: {complaints}");
    }
    let is_static = build.contains("static");
    let dynamic_edits = if is_static { &[] } else { DYNAMIC_EDITS };
    for edit in EDITS.iter().chain(dynamic_edits) {
        survives_edit(case, edit).context(edit)?;
    }
    Ok(())
}

fn survives_edit(case: &Case, edit: &str) -> Result<()> {
    let copy = tempfile::tempdir_in(&case.folder)?;
    for file in &case.built.files {
        let mut shell = command("sh");
        shell.arg("-c").arg(format!("cp ../$1 . && {edit}"));
        succeed(shell.args(["sh", file]).current_dir(&copy))?;
    }
    case.built.check_copy(copy.path())
}

macro_rules! builds {
    ($($build:ident)*) => {$(
        #[test]
        fn $build() -> Result<()> {
            survives_packaging(&stringify!($build).replace('_', "-"))
        }
    )*};
}

builds! {
    bfd_pie bfd_fixed bfd_one_segment bfd_static bfd_static_pie bfd_shared
    gold_pie gold_fixed gold_shared
    lld_pie lld_fixed lld_huge_pages lld_static lld_shared
    mold_pie mold_fixed mold_shared
}
