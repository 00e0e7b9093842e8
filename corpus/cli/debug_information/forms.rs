//! Each form of DWARF symbolises as it did, and stays sound.

use std::fs;

use anyhow::{Context, Result};
use relace_harness::debug::{LLVM_SYMBOLIZER, TOOLS};
use relace_harness::elf::Elf;
use relace_harness::relace::WORST_LAYOUT;
use relace_harness::soundness;

use super::{CLANG, GCC, RELOCATIONS, place_of, rewrite, warnings, with_subject};
use crate::support::{Desk, at_empty_desk, messages};

/// Checks the worst layout of `app`. Both it and the output must have `sections`.
fn check(desk: &Desk, sections: &[&str]) -> Result<()> {
    let rewritten = rewrite(desk, WORST_LAYOUT)?;
    assert_eq!(warnings(desk)?, [""; 0]);
    for file in [&rewritten.input, &rewritten.output] {
        let elf = Elf::read(file)?;
        for name in sections {
            assert!(elf.section(name).is_some(), "{file:?} lacks {name}");
        }
    }
    let order = |file| -> Result<Vec<String>> {
        let names = Elf::read(file)?.sections.into_iter().map(|it| it.name);
        Ok(names.filter(|it| it.starts_with(".debug")).collect())
    };
    assert!(order(&rewritten.output)?.starts_with(&order(&rewritten.input)?));
    assert!(rewritten.check()? > 150);
    Ok(())
}

fn form(units: [&str; 2], link_flags: &str, sections: &[&str]) -> Result<()> {
    with_subject(units, link_flags, &[], |desk| check(desk, sections))
}

#[test]
fn gcc_4_and_5_with_macros() -> Result<()> {
    let units = ["g++ -O2 -g3 -gdwarf-4", "g++ -O2 -g3"];
    form(
        units,
        RELOCATIONS,
        &[".debug_loc", ".debug_loclists", ".debug_macro"],
    )
}

#[test]
fn clang_4_and_5_whose_old_bodies_can_run() -> Result<()> {
    let units = ["clang++ -O2 -gdwarf-4", CLANG];
    form(units, "", &[".debug_ranges", ".debug_addr"])
}

#[test]
fn discarded_functions_and_gdbs_index() -> Result<()> {
    let units = [
        "clang++ -O2 -g -ggnu-pubnames",
        "g++ -O2 -gdwarf-4 -ggnu-pubnames -ffunction-sections",
    ];
    form(
        units,
        "-fuse-ld=lld -Wl,--gc-sections,--gdb-index,--emit-relocs",
        &[".gdb_index"],
    )
}

#[test]
fn an_index_of_names() -> Result<()> {
    let unit = "clang++ -O2 -g -gpubnames -gdwarf-aranges -ffunction-sections";
    form(
        [unit; 2],
        "-Wl,--gc-sections,--emit-relocs",
        &[".debug_names", ".debug_aranges"],
    )
}

#[test]
fn type_units_and_version_3() -> Result<()> {
    let units = [
        "g++ -O2 -gdwarf-4 -fdebug-types-section",
        "g++ -O2 -gdwarf-3",
    ];
    form(units, RELOCATIONS, &[".debug_types"])
}

#[test]
fn offsets_of_64_bits() -> Result<()> {
    form(
        ["g++ -O2 -g -gdwarf64", "clang++ -O2 -gdwarf-4 -gdwarf64"],
        RELOCATIONS,
        &[],
    )?;
    // Only an index fits here, and addr2line ignores those.
    with_subject(["clang++ -O2 -g -gdwarf64"; 2], RELOCATIONS, &[], |desk| {
        assert!(rewrite(desk, WORST_LAYOUT)?.check_symbolising(LLVM_SYMBOLIZER)? > 150);
        soundness::check(&desk.path("app"), &desk.path("new"))
    })
}

#[test]
fn new_code_where_old_code_was() -> Result<()> {
    with_subject([GCC, CLANG], RELOCATIONS, &[], |desk| {
        let rewritten = rewrite(desk, &["-reorder-blocks=reverse", "-use-old-text"])?;
        let functions = &rewritten.report.functions;
        let mut bodies = functions.iter().filter_map(|it| it.output_address);
        assert!(bodies.any(|new| {
            rewritten
                .report
                .function_at(new)
                .is_ok_and(|it| it.output_address != Some(new))
        }));
        assert!(rewritten.check()? > 150);
        Ok(())
    })
}

#[test]
fn units_that_refer_to_each_other() -> Result<()> {
    form(
        ["g++ -O2 -g -flto"; 2],
        "-O2 -g -flto -Wl,--emit-relocs",
        &[],
    )
}

/// Dozens of units share each 256 bytes of the output, where addr2line loses the last.
#[test]
fn many_tiny_units() -> Result<()> {
    const UNITS: usize = 80;
    at_empty_desk(&TOOLS, |desk| {
        for number in 0..UNITS {
            let source = format!(
                ".p2align 6; .type f{number}, @function
                 f{number}: test %edi, %edi; jz 1f; ret
                 1: .rept 6; stc; .endr; ret
                 .size f{number}, . - f{number}; .section .note.GNU-stack\n"
            );
            desk.write(&format!("{number}.s"), source)?;
        }
        desk.write("main.c", "int main(void) { return 42; }")?;
        desk.shell("gcc -gdwarf-4 -Wl,--emit-relocs main.c *.s -o app")?;
        assert!(rewrite(desk, WORST_LAYOUT)?.check()? > 8 * UNITS);
        Ok(())
    })
}

#[test]
fn compressed_sections_stay_compressed() -> Result<()> {
    with_subject([GCC, CLANG], "", &["objcopy"], |desk| {
        fs::rename(desk.path("app"), desk.path("plain"))?;
        for (method, mark) in [
            ("zlib", "ZLIB"),
            ("zstd", "ZLIB"),
            ("zlib-gnu", ".zdebug_info"),
        ] {
            desk.run(&format!(
                "objcopy --compress-debug-sections={method} plain app"
            ))?;
            let rewritten = rewrite(desk, WORST_LAYOUT)?;
            assert_eq!(warnings(desk)?, [""; 0]);
            assert!(desk.run("readelf -t new")?.contains(mark));
            // LLVM no longer reads the old GNU form.
            if method == "zlib-gnu" {
                desk.run("objcopy --decompress-debug-sections app")?;
                desk.run("objcopy --decompress-debug-sections new")?;
            }
            assert!(rewritten.check()? > 150);
        }
        Ok(())
    })
}

/// The output must do without the input's split files.
fn check_split(desk: &Desk, files: &[(&str, &str)]) -> Result<()> {
    check(desk, &[".debug_addr"])?;
    for (old, new) in files {
        soundness::check(&desk.path(old), &desk.path(new))?;
        fs::remove_file(desk.path(old))?;
    }
    assert!(place_of(desk, " main")?.starts_with("main\n"));
    Ok(())
}

#[test]
fn split_units_of_both_versions() -> Result<()> {
    for versions in [[4, 5], [5, 4]] {
        let [gcc, clang] = [(GCC, versions[0]), (CLANG, versions[1])]
            .map(|(compiler, version)| format!("{compiler} -gdwarf-{version} -gsplit-dwarf"));
        with_subject([&gcc, &clang], RELOCATIONS, &[], |desk| {
            check_split(
                desk,
                &[
                    ("first.dwo", "new.dwo/0-first.dwo"),
                    ("second.dwo", "new.dwo/1-second.dwo"),
                ],
            )
        })?;
    }
    Ok(())
}

#[test]
fn packages_of_both_versions() -> Result<()> {
    for (compiler, packer) in [("g++ -gdwarf-4", "dwp"), ("clang++ -gdwarf-5", "llvm-dwp")] {
        let unit = format!("{compiler} -O2 -gsplit-dwarf -fdebug-types-section");
        with_subject(
            [&unit; 2].map(String::as_str),
            RELOCATIONS,
            &[packer],
            |desk| {
                desk.run(&format!("{packer} first.dwo second.dwo -o app.dwp"))?;
                desk.run("rm first.dwo second.dwo")?;
                check_split(desk, &[("app.dwp", "new.dwp")])
            },
        )?;
    }
    Ok(())
}

#[test]
fn the_output_is_the_same_on_one_thread() -> Result<()> {
    with_subject([GCC, CLANG], RELOCATIONS, &[], |desk| {
        for threads in [1, 5] {
            desk.run(&format!(
                "relace app -o {threads} -update-debug-sections -thread-count={threads}"
            ))?;
        }
        assert!(fs::read(desk.path("1"))? == fs::read(desk.path("5"))?);
        Ok(())
    })
}

#[test]
fn common_entries_of_version_4_unwind_and_verify() -> Result<()> {
    let unit = "g++ -O2 -g -Wa,--gdwarf-cie-version=4";
    with_subject([unit; 2], RELOCATIONS, &[], |desk| {
        let rewritten = rewrite(desk, &[WORST_LAYOUT, &["--verify"]].concat())?;
        let main = rewritten
            .report
            .functions
            .iter()
            .find(|it| it.name == "main");
        let main = main
            .and_then(|it| it.output_address)
            .context("main did not move")?;
        let frames = desk.run("readelf --debug-dump=frames new")?;
        assert!(frames.contains("Segment Size") && frames.contains(&format!("pc={main:016x}")));
        Ok(())
    })
}

/// Each code address of `file`'s call sites, as llvm-dwarfdump reads it.
fn return_addresses(desk: &Desk, file: &str) -> Result<Vec<u64>> {
    let dump = desk.run(&format!("llvm-dwarfdump --debug-info {file}"))?;
    let values = dump
        .lines()
        .filter_map(|it| it.trim().strip_prefix("DW_AT_call_return_pc\t(0x"));
    values
        .map(|it| Ok(u64::from_str_radix(it.trim_end_matches(')'), 16)?))
        .collect()
}

/// No reader understands all of these in the input, so the output is compared with that of a build
/// that has the same code and the usual forms.
#[test]
fn llvms_sums_of_addresses_and_offsets_of_lines() -> Result<()> {
    with_subject([CLANG; 2], RELOCATIONS, &[], |desk| {
        let usual = rewrite(desk, WORST_LAYOUT)?;
        let calls = return_addresses(desk, "new")?;
        assert!(calls.len() > 10);
        let [expressions, form] =
            ["Expressions", "Form"].map(|it| format!("-mllvm -minimize-addr-in-v5={it}"));
        for flags in [
            [&*expressions, &*form],
            [
                &format!("{form} -gsplit-dwarf"),
                &format!("{expressions} -gsplit-dwarf -fsplit-dwarf-inlining"),
            ],
            ["-mllvm -emit-func-debug-line-table-offsets"; 2],
        ] {
            desk.run(&format!("{CLANG} {} -c subject.cpp -o first.o", flags[0]))?;
            desk.run(&format!(
                "{CLANG} {} -c subject.cpp -o second.o -DSECOND",
                flags[1]
            ))?;
            desk.run(&format!("g++ first.o second.o -o odd {RELOCATIONS}"))?;
            let said = messages(
                &mut desk.command(&format!("relace odd -o new {}", WORST_LAYOUT.join(" "))),
            )?;
            assert!(!said.contains("warning"), "{said}");
            assert!(usual.check_symbolising(LLVM_SYMBOLIZER)? > 150);
            if !flags[0].contains("split") {
                soundness::check(&usual.input, &usual.output)?;
                assert_eq!(return_addresses(desk, "new")?, calls);
            }
        }
        Ok(())
    })
}
