//! The files that take counters, and the state that the counters leave alone.

use std::fs;

use anyhow::{Context, Result};
use relace_harness::build::{EXECUTABLE, LIBRARY};
use relace_harness::elf::Elf;
use relace_harness::process::{command, stdout_of, succeed, write_executable};
use relace_harness::relace::WORST_LAYOUT;

use super::{CONSERVATIVE, Instrumented};
use crate::support::{Case, PLAIN, expect_refusal, listing, with_program};

/// The corpus runs these with the usual counters.
#[test]
fn atomic_counters_keep_flags_registers_the_red_zone_and_unwinding() -> Result<()> {
    for build in [
        "machine_state::bfd",
        "live_flags::bfd",
        "backtrace::gcc",
        "backtrace::clang",
    ] {
        with_program(build, &[], |case| {
            let program = Instrumented::new(case, &[CONSERVATIVE])?;
            program.run().context(build)?;
            let counts = program.counts(EXECUTABLE)?;
            for name in &case.recipe.moved {
                assert!(counts.entries(name)? > 0, "{name} in {build}");
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn indirect_calls_have_their_targets_whatever_the_operand() -> Result<()> {
    with_program("machine_state::bfd", &[], |case| {
        let program = Instrumented::new(case, &[])?;
        program.run()?;
        let counts = program.counts(EXECUTABLE)?;
        let registers = case
            .recipe
            .moved
            .iter()
            .filter(|name| name.starts_with("call_"));
        let sites = registers.map(|name| (name.as_str(), 1));
        for (caller, sites) in sites.chain([("stack_operands", 5), ("memory_operands", 2)]) {
            assert_eq!(
                counts.calls(caller, "forks_and_returns")?,
                sites * 128,
                "{caller}"
            );
        }
        Ok(())
    })
}

#[test]
fn a_library_counts_from_its_resolvers_on_each_time_it_is_opened() -> Result<()> {
    for build in ["bfd", "lld", "no-init", "bare"] {
        with_program(&format!("plugin::{build}"), &["readelf"], |case| {
            let library = case.built.folder.join(LIBRARY);
            let dynamic = stdout_of(command("readelf").arg("--dynamic").arg(library))?;
            assert_eq!(dynamic.contains("(INIT)"), matches!(build, "bfd" | "lld"));

            let program = Instrumented::new(case, &[])?;
            program.run()?;
            let counts = program.counts(LIBRARY)?;
            let hooks = if build == "bare" {
                &[][..]
            } else {
                &["construct", "destruct"]
            };
            for name in hooks.iter().chain(&["resolve"]) {
                assert_eq!(counts.entries(name)?, 3, "{name} in {build}");
            }
            assert_eq!(counts.entries("serve")?, 15, "{build}");
            assert_eq!(counts.entries("chosen")?, 15, "{build}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_preloaded_library_counts_in_a_program_that_does_not() -> Result<()> {
    with_program("plugin::bfd", &[], |case| {
        let program = Instrumented::new(case, &[])?;
        let preload = format!("LD_PRELOAD={}", case.folder.join(LIBRARY).display());
        let mut host = command("env");
        program.check(
            host.arg(preload)
                .arg(&case.input)
                .env("LD_LIBRARY_PATH", &case.folder),
        )?;
        let counts = program.counts(LIBRARY)?;
        for (name, entries) in [
            ("resolve", 1),
            ("construct", 1),
            ("serve", 15),
            ("destruct", 1),
        ] {
            assert_eq!(counts.entries(name)?, entries, "{name}");
        }
        assert_eq!(listing(&program.profiles)?, [LIBRARY]);
        Ok(())
    })
}

#[test]
fn a_program_with_a_retpoline_plt_has_counts() -> Result<()> {
    with_program("plt::openbsd", &[], |case| {
        let program = Instrumented::new(case, &[])?;
        program.run()?;
        let counts = program.counts(EXECUTABLE)?;
        assert_eq!(counts.calls("main", "many_imports")?, 1);
        assert_eq!(counts.calls("main", "conditional_tail_import")?, 2);
        assert!(counts.entries("compare")? >= 4);
        Ok(())
    })
}

fn is_rewritten_but_not_instrumented(case: &Case, system: &str) -> Result<()> {
    expect_refusal(case.command().arg("-instrument"), system)?;
    assert!(listing(&case.folder)?.is_empty());
    let report = case
        .relace
        .rewrite(&case.input, &case.output, WORST_LAYOUT)?;
    assert!(case.function(&report, "collatz")?.output_address.is_some());
    Ok(())
}

#[test]
fn another_systems_header_is_refused_by_name() -> Result<()> {
    const EI_OSABI: usize = 7;
    for (system, number) in [("FreeBSD", 9), ("OpenBSD", 12)] {
        with_program(PLAIN, &[], |case| {
            let mut bytes = fs::read(&case.input)?;
            bytes[EI_OSABI] = number;
            write_executable(&case.input, &bytes)?;
            is_rewritten_but_not_instrumented(case, system)
        })?;
    }
    Ok(())
}

#[test]
fn another_systems_note_is_refused_by_name() -> Result<()> {
    for (system, section) in [("FreeBSD", ".note.tag"), ("OpenBSD", ".note.openbsd.ident")] {
        with_program(PLAIN, &["objcopy"], |case| {
            // It takes the place of the note that names Linux.
            let mut file = Elf::read(&case.input)?;
            let range = file
                .section(".note.ABI-tag")
                .context("no note")?
                .file_range
                .clone();
            let note = [
                b"\x08\0\0\0\x0c\0\0\0\x01\0\0\0",
                system.as_bytes(),
                &[0; 13],
            ]
            .concat();
            file.bytes[range].copy_from_slice(&note);
            write_executable(&case.input, &file.bytes)?;
            let rename = format!("--rename-section=.note.ABI-tag={section}");
            succeed(command("objcopy").arg(rename).arg(&case.input))?;
            is_rewritten_but_not_instrumented(case, system)
        })?;
    }
    Ok(())
}
