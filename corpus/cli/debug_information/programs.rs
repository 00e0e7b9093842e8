//! Other programs than the subject: the corpus, and Debian's Python.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use relace_harness::build::Built;
use relace_harness::debug::{Rewritten, TOOLS};
use relace_harness::elf::Elf;
use relace_harness::program::{Recipe, all_recipes};
use relace_harness::relace::{ALL_PASSES, TINY_REACH, WORST_LAYOUT};

use crate::support::{Desk, at_empty_desk};

const FORMS: [&str; 4] = [
    "-gdwarf-5",
    "-gdwarf-4",
    "-gdwarf-5 -gsplit-dwarf",
    "-gdwarf-4 -gsplit-dwarf",
];

/// Checks the corpus builds whose names start with `prefix`, each in one of the forms.
fn check_corpus(prefix: &str, flags: &[&str]) -> Result<()> {
    let mut recipes = all_recipes()?;
    recipes.retain(|it| it.name.starts_with(prefix));
    let needed = Vec::from_iter(recipes.iter().flat_map(Recipe::tools).chain(TOOLS));
    at_empty_desk(&needed, |desk| {
        let (mut instructions, mut failures) = (0, Vec::new());
        for (recipe, form) in recipes.iter().zip(FORMS.into_iter().cycle()) {
            let is_rust = recipe.command[0] == "rustc";
            let form = if is_rust { "-g" } else { form };
            match check_build(desk, recipe.clone(), form, flags) {
                Ok(count) => instructions += count,
                Err(error) => failures.push(format!("{} with {form}: {error:#}", recipe.name)),
            }
        }
        println!("{instructions} instructions of {} builds", recipes.len());
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        assert!(instructions > 0);
        Ok(())
    })
}

/// Returns how many instructions have a line. The files of a build that fails stay.
fn check_build(desk: &Desk, mut recipe: Recipe, form: &str, flags: &[&str]) -> Result<usize> {
    recipe.flags.retain(|flag| !flag.contains("--strip-debug"));
    recipe.flags.extend(form.split(' ').map(String::from));
    let (folder, mut instructions) = (desk.path(recipe.name.replace("::", ".")), 0);
    for file in Built::new(&recipe, &folder)?.files {
        let (input, output) = (folder.join(file), folder.join("new"));
        instructions += Rewritten::new(&desk.relace, &input, &output, flags)?.check()?;
    }
    fs::remove_dir_all(folder)?;
    Ok(instructions)
}

#[test]
fn folded_promoted_and_inlined_code() -> Result<()> {
    check_corpus(
        "passes::",
        &[WORST_LAYOUT, ALL_PASSES, &["-use-old-text"]].concat(),
    )
}

#[test]
fn code_between_veneers() -> Result<()> {
    check_corpus("passes::", &[WORST_LAYOUT, &[TINY_REACH]].concat())
}

#[test]
#[ignore = "takes minutes; `make sweep-debug` runs it"]
fn the_whole_corpus_with_veneers() -> Result<()> {
    let prefix = std::env::var("CORPUS_PREFIX").unwrap_or_default();
    check_corpus(&prefix, &[WORST_LAYOUT, &[TINY_REACH]].concat())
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
    let flags = [WORST_LAYOUT, &["--debug-file", &debug_file]].concat();
    at_empty_desk(&TOOLS, |desk| {
        let count = Rewritten::new(&desk.relace, input, &desk.path("new"), &flags)?.check()?;
        println!("{count} instructions");
        assert!(count > 500_000);
        relace_harness::soundness::check(debug_file.as_ref(), &desk.path("new.debug"))
    })
}
