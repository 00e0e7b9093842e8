//! What cannot be updated is reported, and describes no code afterwards.

use std::fs;

use anyhow::Result;
use relace_harness::relace::WORST_LAYOUT;

use super::{CLANG, GCC, RELOCATIONS, place_of, rewrite, warnings, with_subject};
use crate::support::{Desk, expect_refusal, listing, messages};

fn edit_section(desk: &Desk, from: &str, name: &str, edit: impl FnOnce(&mut [u8])) -> Result<()> {
    desk.run(&format!(
        "objcopy --dump-section {name}=section {from} copy"
    ))?;
    let mut bytes = fs::read(desk.path("section"))?;
    edit(&mut bytes);
    desk.write("section", bytes)?;
    desk.run(&format!(
        "objcopy --update-section {name}=section {from} app"
    ))
    .map(drop)
}

#[test]
fn a_unit_of_an_unknown_version_is_emptied_and_the_other_is_kept() -> Result<()> {
    with_subject([GCC; 2], "", &["objcopy"], |desk| {
        desk.run("cp app sound")?;
        edit_section(desk, "sound", ".debug_info", |bytes| bytes[4] = 99)?;
        rewrite(desk, WORST_LAYOUT)?;
        let [warning] = &warnings(desk)?[..] else {
            panic!("{:?}", warnings(desk)?);
        };
        assert!(
            warning.contains("emptied the unit at offset 0x0"),
            "{warning}"
        );
        assert!(place_of(desk, " main")?.starts_with("??"));
        assert!(place_of(desk, " _Z6settleP7Accountii")?.starts_with("settle\n"));
        relace_harness::soundness::check(&desk.path("sound"), &desk.path("new"))
    })
}

#[test]
fn a_missing_split_file_is_reported_and_never_paired_with_the_output() -> Result<()> {
    with_subject(
        ["clang++ -O2 -g -gsplit-dwarf"; 2],
        RELOCATIONS,
        &[],
        |desk| {
            desk.run("mv first.dwo away")?;
            rewrite(desk, WORST_LAYOUT)?;
            assert_eq!(
                warnings(desk)?,
                ["debug information: cannot update first.dwo: it was not found"]
            );
            desk.run("mv away first.dwo")?;
            let main = place_of(desk, " main")?;
            assert!(
                main.starts_with("??\n") && main.contains("subject.cpp:"),
                "{main}"
            );
            assert!(place_of(desk, " _Z6settleP7Accountii")?.starts_with("settle\n"));
            Ok(())
        },
    )
}

#[test]
fn the_debug_file_must_be_the_inputs() -> Result<()> {
    with_subject([GCC; 2], "-Wl,--build-id", &["objcopy"], |desk| {
        desk.run("g++ second.o first.o -Wl,--build-id -o other")?;
        desk.run("objcopy --strip-all --add-gnu-debuglink=other app")?;
        let before = listing(&desk.folder)?;
        for (file, cause) in [
            ("other", "another build"),
            ("app", "no debug information"),
            ("subject.cpp", "ELF"),
        ] {
            expect_refusal(
                &mut desk.command(&format!("relace app -o new --debug-file {file}")),
                cause,
            )?;
        }
        assert_eq!(listing(&desk.folder)?, before);
        let hint = messages(&mut desk.command("relace app -o new -update-debug-sections"))?;
        assert!(hint.contains("--debug-file"), "{hint}");
        Ok(())
    })
}

#[test]
fn damage_never_fails_the_run() -> Result<()> {
    with_subject(["g++ -O2 -gdwarf-4", CLANG], "", &["objcopy"], |desk| {
        let sound = fs::read(desk.path("app"))?;
        let elf = relace_harness::elf::Elf::read(&desk.path("app"))?;
        let sections: Vec<_> = elf
            .sections
            .iter()
            .filter(|it| it.name.starts_with(".debug"))
            .collect();
        let mut random = fastrand::Rng::with_seed(5);
        let rounds = std::env::var("DAMAGE_ROUNDS").map_or(Ok(60), |it| it.parse())?;
        let mut noticed = 0;
        for round in 0..rounds {
            let (mut bytes, section) = (sound.clone(), sections[round % sections.len()]);
            for _ in 0..random.usize(1..6) {
                let offset = random.usize(section.file_range.clone());
                let value = [0, 0xff, random.u8(..)][random.usize(..3)];
                bytes[offset..][..random.usize(1..9)].fill(value);
            }
            desk.write("damaged", bytes)?;
            let said = messages(&mut desk.command("relace damaged -o new -update-debug-sections"))?;
            noticed += usize::from(said.contains("debug"));
        }
        assert!(noticed > rounds / 10);
        Ok(())
    })
}

#[test]
fn the_inputs_debug_file_is_not_overwritten() -> Result<()> {
    with_subject([GCC; 2], "", &[], |desk| {
        desk.run("objcopy --only-keep-debug app new.debug")?;
        let mut clash = desk.command("relace app -o new --debug-file new.debug");
        expect_refusal(&mut clash, "belongs to the input")
    })
}

#[test]
fn useless_packages_are_reported_and_the_split_files_are_used() -> Result<()> {
    with_subject(["clang++ -O2 -g -gsplit-dwarf"; 2], "", &[], |desk| {
        desk.write("app.dwp", "junk")?;
        desk.write("new.dwp", "junk")?;
        rewrite(desk, WORST_LAYOUT)?;
        let said = warnings(desk)?.join("\n");
        assert!(
            said.contains("cannot use") && said.contains("delete the old"),
            "{said}"
        );
        desk.run("rm new.dwp")?;
        assert!(place_of(desk, " main")?.starts_with("main\n"));
        Ok(())
    })
}

#[test]
fn a_rewrite_in_place_keeps_the_original_only_if_that_knows_more() -> Result<()> {
    with_subject([GCC; 2], "", &["objcopy"], |desk| {
        desk.shell("cp app sound; echo mine >app.orig; echo junk >junk")?;
        desk.run("relace app -o app")?;
        assert!(!desk.path("app.orig1").exists());

        edit_section(desk, "sound", ".debug_info", |bytes| bytes[4] = 99)?;
        desk.run("objcopy --add-section .debug_unheard_of=junk sound other")?;
        for (file, copy) in [("app", "app.orig1"), ("other", "other.orig")] {
            let before = fs::read(desk.path(file))?;
            desk.run(&format!("relace {file} -o elsewhere"))?;
            assert!(!desk.path(copy).exists());
            let said = messages(&mut desk.command(&format!("relace {file} -o {file}")))?;
            assert!(
                said.contains(&format!("kept the old {file} as {copy}")),
                "{said}"
            );
            assert!(fs::read(desk.path(copy))? == before);
        }
        assert_eq!(desk.read("app.orig")?, "mine\n");
        Ok(())
    })
}

#[test]
fn a_stripped_file_hears_only_of_what_it_had() -> Result<()> {
    with_subject([GCC; 2], "", &["objcopy"], |desk| {
        desk.shell(
            "objcopy --only-keep-debug app app.debug; echo common >link; : >nothing
             objcopy --strip-all app bare
             objcopy --add-section .gnu_debugaltlink=link --add-section .debug_none=nothing bare
             objcopy --add-gnu-debuglink=app.debug bare linked",
        )?;
        for flags in ["", "-update-debug-sections=0"] {
            let said = |file| messages(&mut desk.command(&format!("relace {file} -o new {flags}")));
            assert!(!said("bare")?.contains("warning"));
            let said = said("linked")?;
            assert!(
                said.matches("warning").count() == 1
                    && said.contains("--debug-file")
                    && !said.contains("dropped"),
                "{said}"
            );
        }
        Ok(())
    })
}

#[test]
fn a_split_file_may_have_the_name_of_the_outputs_folder() -> Result<()> {
    with_subject(["g++ -O2 -g -gsplit-dwarf"; 2], "", &[], |desk| {
        desk.run("relace app -o first")?;
        assert_eq!(
            listing(&desk.path("first.dwos"))?,
            ["0-first.dwo", "1-second.dwo"]
        );
        Ok(())
    })
}
