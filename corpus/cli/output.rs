//! What the output holds. The corpus runner checks the program headers of every output.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result};
use relace_harness::elf::Elf;
use relace_harness::process::{command, succeed, write_executable};
use relace_harness::relace::{BEST_LAYOUT, FULL_JOB, WORST_LAYOUT};

use crate::support::{PLAIN, at_empty_desk, messages, with_program};

#[test]
fn each_layout_has_its_own_build_id() -> Result<()> {
    with_program(PLAIN, &[], |case| {
        let mut ids = BTreeSet::from([Elf::read(&case.input)?.build_id]);
        for layout in [FULL_JOB, WORST_LAYOUT] {
            case.rewrite(layout)?;
            let id = Elf::read(&case.output)?.build_id;
            assert!(id.is_some() && ids.insert(id));
        }
        Ok(())
    })
}

#[test]
fn stale_sections_are_dropped_with_a_message() -> Result<()> {
    with_program(PLAIN, &[], |case| {
        let dropping = [FULL_JOB, &["-update-debug-sections=0"]].concat();
        let message = messages(case.command().args(dropping))?;
        assert!(message.to_lowercase().contains("debug"), "{message}");
        let (input, output) = (Elf::read(&case.input)?, Elf::read(&case.output)?);
        for name in [".debug_info", ".debug_line", ".rela.text"] {
            assert!(input.section(name).is_some(), "the input lacks {name}");
            assert!(output.section(name).is_none(), "{name} was kept");
        }
        Ok(())
    })
}

/// The input has `.cold` names of its own, two of which belong to other functions.
#[test]
fn symbols_name_the_new_code_and_each_fragment_once() -> Result<()> {
    with_program("cold_parts::gcc-misnamed", &[], |case| {
        let report = case.rewrite(WORST_LAYOUT)?;
        let output = Elf::read(&case.output)?;
        for name in ["rejoin", "catcher"] {
            let function = case.function(&report, name)?;
            let symbol = output.symbol(name).context(name)?;
            assert_eq!(Some(symbol.range.start), function.output_address);
            assert!(symbol.is_function && !symbol.range.is_empty());

            let prefix = format!("{name}.cold.");
            let mut names = BTreeSet::new();
            let mut addresses = BTreeSet::new();
            for part in &output.symbols {
                if part.name.starts_with(&prefix) {
                    assert!(names.insert(&part.name), "{} is named twice", part.name);
                    addresses.insert(part.range.start);
                }
            }
            assert!(function.fragments > 3);
            assert!(addresses.len() + 1 >= function.fragments as usize);
        }
        Ok(())
    })
}

/// perf would take the code there for the variable.
#[test]
fn new_code_lies_past_the_offsets_of_a_modest_bss() -> Result<()> {
    at_empty_desk(&[], |desk| {
        let source =
            "char stored[400000] = {1}, zeros[30000]; int main() { return zeros[9] + 42; }";
        desk.write("app.c", source)?;
        desk.run("gcc app.c -o app")?;
        desk.run("relace app -o new --verify")?;
        let output = Elf::read(&desk.path("new"))?;
        let (stored, zeros) = (output.address("stored")?, output.address("zeros")?);
        let end = output.file_offset(stored)? + (zeros - stored) as usize + 30_000;
        assert!(output.file_offset(output.address("main")?)? >= end);
        Ok(())
    })
}

#[test]
fn an_appended_payload_stays_at_the_end() -> Result<()> {
    with_program(PLAIN, &[], |case| {
        let mut payload = vec![0; 5003];
        fastrand::Rng::with_seed(1).fill(&mut payload);
        let bytes = [fs::read(&case.input)?, payload.clone()].concat();
        write_executable(&case.input, &bytes)?;
        case.rewrite(WORST_LAYOUT)?;
        assert!(fs::read(&case.output)?.ends_with(&payload));
        Ok(())
    })
}

#[test]
fn the_thread_count_changes_no_byte() -> Result<()> {
    with_program("exceptions::gcc-static", &[], |case| {
        let data = case.data_flag(&case.profile()?)?;
        for layout in [WORST_LAYOUT, &[BEST_LAYOUT, &[&data]].concat()] {
            let mut outputs = BTreeSet::new();
            for threads in ["-thread-count=1", "-thread-count=2", "-thread-count=8"] {
                case.rewrite(&[layout, &[threads]].concat())?;
                outputs.insert(fs::read(&case.output)?);
            }
            assert_eq!(outputs.len(), 1, "{layout:?}");
        }
        Ok(())
    })
}

#[test]
fn ocaml_and_haskell_code_stays_where_it_is() -> Result<()> {
    for symbol in ["caml_call_gc", "stg_upd_frame_info"] {
        with_program(PLAIN, &["objcopy"], |case| {
            let flag = format!("--add-symbol={symbol}=.text:0,global");
            succeed(command("objcopy").arg(flag).arg(&case.input))?;
            let report = case.rewrite(FULL_JOB)?;
            assert_eq!(report.pinned["foreign_runtime"].bytes, report.total.bytes);
            Ok(())
        })?;
    }
    Ok(())
}
