//! The commands in the docs, and the build recipes, work as they are written.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use relace_harness::manual::{self, CHECKOUT, Need};
use relace_harness::process::succeed;

use crate::support::{Desk, at_empty_desk};

const TOOLS: &[&str] = &["dot", "gdb", "llvm-bolt", "perf", "xz"];

/// Runs `commands` in a folder that has the docs, the recipes, and Relace where a build leaves it.
fn run(desk: &Desk, commands: &[String]) -> Result<()> {
    let bin = desk.path("target/release");
    fs::create_dir_all(&bin)?;
    symlink(&desk.relace.path, bin.join("relace"))?;
    let folders = ["docs", "recipes"].map(|name| Path::new(CHECKOUT).join(name));
    succeed(desk.command("cp -r").args(folders).arg("."))?;
    manual::run(commands, &desk.folder, &bin)
}

#[test]
fn every_quick_command_runs() -> Result<()> {
    let mut failures = Vec::new();
    for page in manual::pages(CHECKOUT.as_ref())? {
        let name = page.display();
        let text = fs::read_to_string(Path::new(CHECKOUT).join(&page))?;
        let (commands, _) =
            manual::commands(&text, Need::Nothing).with_context(|| name.to_string())?;
        // The next test runs that page.
        if !commands.is_empty() && !page.ends_with("build-systems.md") {
            let outcome = at_empty_desk(TOOLS, |desk| run(desk, &commands));
            failures.extend(outcome.err().map(|error| format!("{name}: {error:#}")));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}

#[test]
fn a_wrong_or_hidden_command_is_found() -> Result<()> {
    let page = "```sh\nmake bench\nrelace app -o out \\\n  -no-such-flag\ntrue\n```\n";
    let (commands, left) = manual::commands(page, Need::Checkout)?;
    assert_eq!(left, ["make bench"]);
    assert!(manual::commands("    relace app -o out\n", Need::Nothing).is_err());
    at_empty_desk(&[], |desk| {
        let error = run(desk, &commands).unwrap_err();
        assert!(format!("{error:#}").contains("failed: relace app"));
        Ok(())
    })
}

#[test]
fn each_build_recipe_makes_an_optimised_program() -> Result<()> {
    at_empty_desk(&["make", "cmake", "cargo", "readelf"], |desk| {
        let page = fs::read_to_string(format!("{CHECKOUT}/docs/build-systems.md"))?;
        run(desk, &manual::commands(&page, Need::Nothing)?.0)?;
        for program in [
            "recipes/app",
            "build/app",
            "recipes/cargo/target/release/words",
        ] {
            let output = |suffix| desk.run(&format!("{program}{suffix} app.c"));
            assert_eq!(output(".fast")?, output("")?);
            let note = desk.run(&format!("readelf -p .note.bolt_info {program}.fast"))?;
            assert!(note.contains(" -data"), "{program}: {note}");
            assert!(
                desk.run(&format!("readelf -WS {program}"))?
                    .contains(".rela.text")
            );
        }
        Ok(())
    })
}
