//! Other programs than the subject: the corpus, and Debian's Python.

use std::io::{Write, stderr};
use std::path::Path;

use anyhow::{Context, Result};
use relace_harness::build::Built;
use relace_harness::debug::{Rewritten, TOOLS};
use relace_harness::elf::Elf;
use relace_harness::program::{Recipe, all_recipes};
use relace_harness::relace::{ALL_PASSES, Relace, WORST_LAYOUT};
use relace_harness::tools;

const FORMS: [&str; 4] = [
    "-gdwarf-5",
    "-gdwarf-4",
    "-gdwarf-5 -gsplit-dwarf",
    "-gdwarf-4 -gsplit-dwarf",
];

/// Checks the corpus builds whose names start with `prefix`, each in one of the forms.
fn check_corpus(prefix: &str, flags: &[&str]) -> Result<()> {
    let relace = Relace::locate(option_env!("CARGO_BIN_EXE_relace"))?;
    let mut recipes = all_recipes()?;
    recipes.retain(|it| it.name.starts_with(prefix));
    let needed = recipes.iter().flat_map(Recipe::tools).chain(TOOLS);
    if let Some(excuse) = tools::excuse(needed) {
        return Ok(writeln!(
            stderr(),
            "skipping a test of debug information: {excuse}"
        )?);
    }
    let (mut instructions, mut failures) = (0, Vec::new());
    for (recipe, form) in recipes.iter_mut().zip(FORMS.into_iter().cycle()) {
        let form = if recipe.command[0] == "rustc" {
            "-g"
        } else {
            form
        };
        recipe.flags.retain(|flag| !flag.contains("--strip-debug"));
        recipe.flags.extend(form.split(' ').map(String::from));
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let mut check = || -> Result<()> {
            for file in Built::new(recipe, folder.path())?.files {
                let (input, output) = (folder.path().join(file), folder.path().join("new"));
                instructions += Rewritten::new(&relace, &input, &output, flags)?.check()?;
            }
            Ok(())
        };
        if let Err(error) = check() {
            let (name, folder) = (&recipe.name, folder.keep());
            failures.push(format!(
                "{name} with {form}, in {}: {error:#}",
                folder.display()
            ));
        }
    }
    println!("{instructions} instructions of {} builds", recipes.len());
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(instructions > 0);
    Ok(())
}

#[test]
fn folded_duplicated_and_inlined_code() -> Result<()> {
    check_corpus(
        "passes::",
        &[WORST_LAYOUT, ALL_PASSES, &["-use-old-text"]].concat(),
    )
}

#[test]
#[ignore = "takes minutes; `make sweep-debug` runs it"]
fn the_whole_corpus() -> Result<()> {
    check_corpus(
        &std::env::var("CORPUS_PREFIX").unwrap_or_default(),
        WORST_LAYOUT,
    )
}

/// It is stripped and optimised at link time. Its debug file is compressed, and has been through dwz.
#[test]
#[ignore = "takes minutes; `make sweep-debug` runs it"]
fn debians_python() -> Result<()> {
    let input = Path::new("/usr/bin/python3.11");
    let id = hex::encode(Elf::read(input)?.build_id.context("no build id")?);
    let debug_file = format!("/usr/lib/debug/.build-id/{}/{}.debug", &id[..2], &id[2..]);
    let relace = Relace::locate(option_env!("CARGO_BIN_EXE_relace"))?;
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let flags = [WORST_LAYOUT, &["--debug-file", &debug_file]].concat();
    let count = Rewritten::new(&relace, input, &folder.path().join("new"), &flags)?.check()?;
    println!("{count} instructions");
    assert!(count > 500_000);
    relace_harness::soundness::check(debug_file.as_ref(), &folder.path().join("new.debug"))
}
