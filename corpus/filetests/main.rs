//! File tests: assembly in, printed IR expected. Each `.s` file in a folder here is one test.
//!
//! A test assembles and links its file, runs `relace dump-ir` on the result, and compares the output
//! with the comment that ends the file. Nothing is run, so the assembly needs no C library and need
//! not compute anything. `test_file.rs` describes the format, and `prelude.inc` has the macros that
//! every file may use.
//!
//! `UPDATE_FILETESTS=1 cargo test --test filetests` rewrites the expectations. Read what changed
//! before you commit it. A failed test leaves its files in `target/tmp/filetests/`.

mod linked;
mod test_file;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use libtest_mimic::{Arguments, Trial};
use relace_harness::process::{command, expect_exit, succeed};
use relace_harness::relace::Relace;
use relace_harness::tools;
use walkdir::WalkDir;

use crate::linked::LinkedFile;
use crate::test_file::TestFile;

const HOME: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/corpus/filetests");

fn main() -> Result<ExitCode> {
    let excuse = tools::excuse(["as", "ld", "diff"]);
    if let Some(excuse) = &excuse {
        eprintln!("skipping the file tests: {excuse}");
    }
    let mut trials = Vec::new();
    for entry in WalkDir::new(HOME).sort_by_file_name() {
        let path = entry?.into_path();
        if path.extension().is_some_and(|it| it == "s") {
            let stem = path.strip_prefix(HOME)?.with_extension("");
            let name = stem.to_string_lossy().replace('/', "::");
            let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("filetests");
            let folder = folder.join(stem);
            let run = move || test(&path, &folder).map_err(|error| format!("{error:#}").into());
            trials.push(Trial::test(name, run).with_ignored_flag(excuse.is_some()));
        }
    }
    ensure!(!trials.is_empty(), "{HOME} holds no test");
    Ok(libtest_mimic::run(&Arguments::from_args(), trials).exit_code())
}

fn test(path: &Path, folder: &Path) -> Result<()> {
    let file = TestFile::parse(&fs::read_to_string(path)?)?;
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)?;
    let printed = dump(&file, folder)?;
    if printed != file.expected {
        if env::var_os("UPDATE_FILETESTS").is_none_or(|it| it != "1") {
            bail!(
                "{} expects other text (-) than was printed (+). If the change is right, run again \
                 with UPDATE_FILETESTS=1.\n{}The files are in {}",
                path.display(),
                line_diff(&file.expected, &printed, folder)?,
                folder.display()
            );
        }
        fs::write(path, file.expecting(&printed))?;
    }
    Ok(fs::remove_dir_all(folder)?)
}

/// The warnings of `relace dump-ir` for the test, and then its IR.
fn dump(file: &TestFile, folder: &Path) -> Result<String> {
    let relace = Relace::locate(option_env!("CARGO_BIN_EXE_relace"))?;
    let linked = LinkedFile::build(file, folder)?;
    let mut dump = command(&relace.path);
    dump.arg("dump-ir").arg(&linked.path);
    dump.args(["--after", &file.stage]).args(&file.flags);
    for function in &file.functions {
        dump.arg("--function").arg(linked.function_name(function)?);
    }
    if !file.profile.is_empty() {
        let profile = linked.resolve_labels(&file.profile);
        let profile = profile.context("cannot make the profile")?;
        dump.arg("-data").arg(write(folder, "fdata", &profile)?);
    }
    let output = succeed(&mut dump)?;
    let text = String::from_utf8([output.stderr, output.stdout].concat())?;
    Ok(linked.restore_names(text))
}

fn line_diff(expected: &str, printed: &str, folder: &Path) -> Result<String> {
    write(folder, "expected", expected)?;
    write(folder, "printed", printed)?;
    let mut diff = command("diff");
    diff.args(["-u", "--label=expected", "--label=printed"]);
    let output = expect_exit(diff.args(["expected", "printed"]).current_dir(folder), 1)?;
    Ok(String::from_utf8(output.stdout)?)
}

fn write(folder: &Path, name: &str, text: &str) -> Result<PathBuf> {
    let path = folder.join(name);
    fs::write(&path, text)?;
    Ok(path)
}
