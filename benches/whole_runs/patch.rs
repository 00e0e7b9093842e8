//! Python passes its workloads with one function replaced and another hooked.

use anyhow::{Result, ensure};
use relace_harness::process::{command, stdout_of, succeed};

use crate::rewrite::Bench;
use crate::subject::{Name, Subject, Workload};

const SOURCE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/corpus/workloads/python_patch.c"
);

/// A library is stripped first.
pub fn check(bench: &Bench, subject: &Subject) -> Result<()> {
    ensure!(!subject.is_compiler(), "the patch is for Python");
    let [object, file] = ["patch.o", "patched"].map(|name| bench.scratch.join(name));
    succeed(
        command("gcc")
            .args(["-O2", "-fPIC", "-c", SOURCE, "-o"])
            .arg(&object),
    )?;
    let strip = (subject.name == Name::Libpython).then_some("--strip-all");
    succeed(command("objcopy").args(strip).args([&subject.input, &file]))?;
    let mut patch = command(&bench.relace.path);
    patch
        .arg("patch")
        .args([&file, &object])
        .arg("-o")
        .arg(&file);
    succeed(patch.arg("--before=PyList_Sort=before_sort"))?;

    let folder = subject.install(&file, &bench.scratch)?;
    for workload in [Workload::Training, Workload::Measuring] {
        succeed(&mut subject.command(folder.path(), workload))?;
    }
    // The tests start other interpreters, and read what those print; so only this run reports.
    let mut listing = subject.command(folder.path(), Workload::Training);
    let printed = stdout_of(listing.arg("--list-tests").env("PATCH_REPORT", "1"))?;
    ensure!(
        printed.contains("both patches ran"),
        "the patches did not run"
    );
    println!("\nPatched, {} passes both workloads", subject.title);
    Ok(())
}
