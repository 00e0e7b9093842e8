//! Each pass has its effect, on a program that goes on working and verifies.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result};
use relace_harness::elf::Elf;
use relace_harness::process::{command, run_program, stdout_of};
use relace_harness::relace::{ALL_PASSES, BEST_LAYOUT, Report};

use crate::support::{Case, at_empty_desk, expect_refusal, messages, with_program};

struct Trial<'a> {
    case: &'a Case,
    data: String,
}

fn with_build(build: &str, test: impl FnOnce(&Trial) -> Result<()>) -> Result<()> {
    with_program(&format!("passes::{build}"), &["objdump"], |case| {
        let data = case.data_flag(&case.profile()?)?;
        test(&Trial { case, data })
    })
}

impl Trial<'_> {
    fn rewrite(&self, flags: &[&str]) -> Result<Report> {
        let fixed = [&self.data, "--verify", "-trap-old-code"];
        self.case.rewrite(&[BEST_LAYOUT, &fixed, flags].concat())
    }

    /// Rewrites with no pass but `pass`, and with none at all. Returns the code of `function` in both.
    fn with_and_without(&self, pass: &str, function: &str) -> Result<[String; 2]> {
        let others = relace::Pass::ALL
            .iter()
            .map(|it| it.name())
            .filter(|&it| it != pass);
        let others = format!("--no-pass={}", Vec::from_iter(others).join(","));
        assert!(
            self.rewrite(&[&others, "--no-pass", pass])?
                .changes
                .is_empty()
        );
        let without = self.code(function)?;
        let changes = self.rewrite(&[&others, "--pass", pass])?.changes;
        assert_eq!(Vec::from_iter(changes.keys()), [&pass.replace('-', "_")]);
        Ok([self.code(function)?, without])
    }

    /// The instructions of the output's hot fragment of `function`.
    fn code(&self, function: &str) -> Result<String> {
        let mut objdump = command("objdump");
        objdump
            .args(["--no-show-raw-insn", "-j", ".text"])
            .arg(format!("--disassemble={function}"));
        let listing = stdout_of(objdump.arg(&self.case.output))?;
        let lines: Vec<_> = listing.lines().filter(|it| it.contains(":\t")).collect();
        assert!(!lines.is_empty(), "{function} is not in .text");
        Ok(lines.join("\n"))
    }

    fn address(&self, name: &str) -> Result<u64> {
        Elf::read(&self.case.output)?.address(name)
    }
}

fn loaded_section<'a>(file: &'a Elf, name: &str) -> Result<&'a [u8]> {
    Ok(&file.bytes[file
        .section(name)
        .context("no such section")?
        .file_range
        .clone()])
}

fn count(code: &str, words: &str) -> usize {
    code.matches(words).count()
}

#[test]
fn identical_functions_fold_unless_they_are_compared() -> Result<()> {
    with_build("gcc", |trial| {
        trial.rewrite(&["-icf=1"])?;
        assert_eq!(trial.address("twin_a")?, trial.address("twin_b")?);
        assert_eq!(trial.address("uses_twin_a")?, trial.address("uses_twin_b")?);
        assert_ne!(trial.address("compared_a")?, trial.address("compared_b")?);
        assert_ne!(
            trial.address("reads_first")?,
            trial.address("reads_second")?
        );
        trial.rewrite(&["-icf=none"])?;
        assert_ne!(trial.address("twin_a")?, trial.address("twin_b")?);
        Ok(())
    })
}

#[test]
fn usual_targets_are_tested_for() -> Result<()> {
    for build in ["gcc", "gcc-fixed-ibt"] {
        with_build(build, |trial| {
            let [with, without] = trial.with_and_without("promote-calls", "calls_indirectly")?;
            assert!(
                with.lines()
                    .any(|it| it.contains("call") && it.contains("<usual>")),
                "{with}"
            );
            assert!(!without.contains("<usual>") && !with.contains("<unusual>"));
            let [with, without] = trial.with_and_without("promote-jumps", "dispatches")?;
            assert_eq!(count(&with, "cmp"), count(&without, "cmp") + 1, "{with}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn only_functions_that_ignore_the_stack_are_inlined() -> Result<()> {
    with_build("gcc", |trial| {
        let [with, without] = trial.with_and_without("inline", "calls_often")?;
        for inlined in ["<clamp>", "<length_of>", "<reads_first>"] {
            assert!(
                without.contains(inlined) && !with.contains(inlined),
                "{with}"
            );
        }
        for called in ["<hook>", "<return_address>", "<seventh>", "<strlen@plt>"] {
            assert!(with.contains(called), "{called}: {with}");
        }
        Ok(())
    })
}

#[test]
fn calls_skip_the_plt_and_constant_slots() -> Result<()> {
    for build in ["gcc-fixed-ibt", "clang-got"] {
        with_build(build, |trial| {
            let [with, without] = trial.with_and_without("bypass-plt", "length_of")?;
            assert!(
                without.contains("@plt") && with.contains("jmp    *"),
                "{with}"
            );
            let direct = trial.code("through_got")?;
            assert!(
                direct.contains("<joins>") && direct.contains("<by_hand>") && !direct.contains('*'),
                "{direct}"
            );
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn jumps_are_saved() -> Result<()> {
    with_build("gcc", |trial| {
        for (pass, function) in [
            ("conditional-tail-calls", "branches_to_tail_call"),
            ("invert-loops", "tests_first"),
            ("duplicate-tails", "joins"),
        ] {
            let [with, without] = trial.with_and_without(pass, function)?;
            assert!(
                count(&with, "jmp") < count(&without, "jmp"),
                "{pass}:\n{with}\n\n{without}"
            );
        }
        let [with, without] = trial.with_and_without("remove-useless-branches", "by_hand")?;
        let signs = [with, without].map(|code| count(&code, "js ") + count(&code, "jns "));
        assert_eq!(signs, [1, 2]);
        let jumps = |flag| -> Result<usize> {
            trial.rewrite(&["-reorder-blocks=none", flag])?;
            Ok(count(&trial.code("by_hand")?, "jmp"))
        };
        assert!(jumps("-peepholes=double-jumps")? < jumps("-peepholes=none")?);
        Ok(())
    })
}

#[test]
fn the_likelier_of_two_distant_ways_takes_the_jump() -> Result<()> {
    with_build("gcc", |trial| {
        let conditions = trial
            .with_and_without("spare-branches", "leans")?
            .map(|code| {
                let mut lines = code.lines().skip_while(|it| !it.contains("$0x70"));
                lines
                    .nth(1)
                    .and_then(|it| Some(it.split_whitespace().nth(1)?.to_owned()))
            });
        assert_eq!(conditions, [Some("je".into()), Some("jne".into())]);
        Ok(())
    })
}

#[test]
fn a_pass_that_is_not_safe_says_so() -> Result<()> {
    with_program("flag_arguments::gcc-fixed", &[], |case| {
        let data = case.data_flag(&case.profile()?)?;
        let message = messages(case.command().args([&data, "--pass=promote-calls"]))?;
        assert!(
            message.contains("promote-calls did not run, as takes_carry may take the flags"),
            "{message}"
        );
        Ok(())
    })
}

#[test]
fn only_a_large_program_is_inlined_unasked_and_only_where_a_debugger_can_follow() -> Result<()> {
    at_empty_desk(&[], |desk| {
        let inlines = |instructions: u32, build: &str, flags: &[&str]| -> Result<bool> {
            let source = format!(
                r#"__attribute__((noipa)) int leaf(int x) {{ return x + 41; }}
                int main(int count) {{
                  __asm__(".fill {instructions}, 2, 0xc089" ::: "rax");
                  return leaf(count) & 63;
                }}"#
            );
            desk.write("app.c", source)?;
            desk.run(&format!("gcc -O2 {build} app.c -o app"))?;
            desk.write(
                "app.fdata",
                "0 [unknown] 0 1 main 0 0 9\n0 [unknown] 0 1 leaf 0 0 9\n",
            )?;
            let (output, data) = (
                desk.path("new"),
                format!("-data={}", desk.path("app.fdata").display()),
            );
            let flags = [BEST_LAYOUT, &[&data, "--verify"], flags].concat();
            let report = desk.relace.rewrite(&desk.path("app"), &output, &flags)?;
            run_program(&output)?;
            Ok(report.changes.contains_key("inline"))
        };
        const LARGE: u32 = 600_000;
        assert!(!inlines(1000, "-rdynamic", &[])?);
        assert!(inlines(LARGE, "-rdynamic", &["-enable-bat"])?);
        assert!(!inlines(LARGE, "-rdynamic", &["-no-inline"])?);
        desk.write("other.c", "int other(void) { return 1; }")?;
        desk.run("gcc -g -c other.c")?;
        assert!(inlines(LARGE, "-rdynamic other.o", &[])?);
        // The name of `leaf` is not public here, and there its lines are described.
        assert!(!inlines(LARGE, "", &[])?);
        assert!(!inlines(
            LARGE,
            "-rdynamic -g",
            &["-update-debug-sections=0"]
        )?);
        Ok(())
    })
}

#[test]
fn instructions_shrink_go_and_align() -> Result<()> {
    with_build("gcc", |trial| {
        let size = || -> Result<u64> {
            let output = Elf::read(&trial.case.output)?;
            let range = &output.symbol("by_hand").context("no symbol")?.range;
            Ok(range.end - range.start)
        };
        let [with, without] = trial.with_and_without("remove-nops", "by_hand")?;
        assert_eq!([count(&with, "nop"), count(&without, "nop")], [0, 1]);
        let unshortened = size()? + 4;
        let [with, _] = trial.with_and_without("shorten-instructions", "by_hand")?;
        assert_eq!(unshortened - size()?, 5 + 3 + 3 + 1, "{with}");
        let [with, without] = trial.with_and_without("trap-after-jumps", "dispatches")?;
        assert_eq!([count(&with, "int3"), count(&without, "int3")], [1, 0]);

        let head = |code: &str| -> Result<u64> {
            let line = code
                .lines()
                .find(|it| it.contains("%rdi,%rax"))
                .context("no loop")?;
            Ok(u64::from_str_radix(
                line.split(':').next().unwrap_or_default().trim(),
                16,
            )?)
        };
        let [with, _] = trial.with_and_without("align-loops", "spins")?;
        assert!(head(&with)? % 64 == 0 && with.contains("nop"), "{with}");
        Ok(())
    })
}

#[test]
fn tables_move_and_warm_blocks_split_off() -> Result<()> {
    with_build("gcc", |trial| {
        let table = |code: &str| -> Result<u64> {
            let comment = code.split("# ").nth(1).context("no table")?;
            Ok(u64::from_str_radix(
                comment.split(' ').next().unwrap_or_default(),
                16,
            )?)
        };
        let [with, without] = trial.with_and_without("move-jump-tables", "dispatches")?;
        let entry = trial.address("dispatches")?;
        assert!(table(&with)? > entry && table(&without)? < entry, "{with}");

        let report = trial.rewrite(&["-split-strategy=cdsplit"])?;
        assert_eq!(trial.case.function(&report, "lukewarm")?.fragments, 3);
        let output = Elf::read(&trial.case.output)?;
        let warm = loaded_section(&output, ".text.warm")?;
        let [hot, middle, cold] =
            ["", ".warm", ".cold"].map(|it| output.address(&format!("lukewarm{it}")).ok());
        assert!(hot.is_some() && hot < middle && middle < cold && !warm.is_empty());

        Ok(())
    })
}

#[test]
fn every_order_gives_another_working_program() -> Result<()> {
    with_build("gcc", |trial| {
        let mut layouts = BTreeSet::new();
        for flag in [
            "-reorder-blocks=ext-tsp",
            "-reorder-blocks=normal",
            "-reorder-blocks=branch-predictor",
            "-reorder-blocks=cluster-shuffle",
            "-reorder-functions=exec-count",
            "-reorder-functions=hfsort",
            "-reorder-functions=pettis-hansen",
            "-reorder-functions=random",
            "-split-strategy=random2",
            "-split-strategy=randomN",
        ] {
            trial.rewrite(&[ALL_PASSES, &[flag]].concat())?;
            let output = Elf::read(&trial.case.output)?;

            assert!(
                layouts.insert(loaded_section(&output, ".text")?.to_vec()),
                "{flag} changes nothing"
            );
        }
        Ok(())
    })
}

#[test]
fn a_file_gives_the_order_of_functions() -> Result<()> {
    with_build("gcc", |trial| {
        let path = trial.case.input.with_extension("order");
        let flags = [
            "-reorder-functions=user",
            &format!("-function-order={}", path.display()),
        ];
        fs::write(&path, "\u{feff}spins\r\n\r\nabsent\r\n main \r\njoins")?;
        trial.rewrite(&flags)?;
        let addresses = ["spins", "main", "joins", "by_hand"].map(|name| trial.address(name).ok());
        assert!(
            addresses.is_sorted() && addresses[0].is_some(),
            "{addresses:x?}"
        );
        fs::write(&path, "absent\n")?;
        expect_refusal(trial.case.command().args(flags), "names no function")?;
        expect_refusal(trial.case.command().arg(flags[0]), "-function-order")
    })
}

#[test]
fn the_verifier_reads_every_byte_that_a_pass_writes() -> Result<()> {
    with_build("gcc", |trial| {
        let case = trial.case;
        let [map, damaged] = ["map", "damaged"].map(|name| case.folder.join(name));
        let flags = [
            "--no-pass=trap-after-jumps,align-loops",
            &format!("--address-map={}", map.display()),
        ];
        trial.rewrite(&[ALL_PASSES, &flags].concat())?;
        let output = Elf::read(&case.output)?;
        for name in ["calls_indirectly", "calls_often", "through_got", "by_hand"] {
            for address in output.symbol(name).context("no symbol")?.range.clone() {
                let mut bytes = output.bytes.clone();
                bytes[output.file_offset(address)?] ^= 0x11;
                fs::write(&damaged, bytes)?;
                let verification = relace::verify(&case.input, &damaged, Some(&map))?;
                assert!(
                    !verification.mismatches.is_empty(),
                    "damage to {name} at {address:#x} passed:\n{}",
                    trial.code(name)?
                );
            }
        }
        Ok(())
    })
}
