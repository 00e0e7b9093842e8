//! A function whose patch would miss some calls, or catch those of another, is refused.

use anyhow::{Context, Result};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection};
use relace_harness::process::{stdout_of, succeed};

use super::patch;
use crate::support::{Desk, at_empty_desk, expect_refusal, messages};

const INLINED: &str = r#"#include <stdio.h>
    int limit = 9;
    int fee(int n) { return (n ^ 0x5a5a) % limit; }
    int (*volatile pointer)(int) = fee;
    __attribute__((noipa)) int total(int n) { return fee(n) + 100; }
    int elsewhere(int);
    int main(int n, char **v) { printf("%d %d %d\n", total(n), pointer(n), elsewhere(n)); }"#;
const FEE: &str = "int fee(int n) { return 50; }";

fn fix(desk: &Desk, source: &str) -> Result<()> {
    desk.write("fix.c", source)?;
    desk.shell("gcc -O2 -w -fPIC -c fix.c")
}

fn output(desk: &Desk, flags: &str) -> Result<String> {
    succeed(&mut patch(desk, &format!("program fix.o -o fixed {flags}")))?;
    stdout_of(&mut desk.command("./fixed"))
}

fn refused(desk: &Desk, flags: &str, cause: &str) -> Result<()> {
    expect_refusal(
        &mut patch(desk, &format!("program fix.o -o fixed {flags}")),
        cause,
    )
}

#[test]
fn inlined_copies_are_found_with_and_without_debug_information() -> Result<()> {
    at_empty_desk(&["clang", "addr2line"], |desk| {
        desk.write("program.c", INLINED)?;
        desk.write(
            "calls.c",
            "int fee(int); int elsewhere(int n) { return fee(n) + 1; }",
        )?;
        desk.write("alone.c", "int elsewhere(int n) { return n; }")?;
        fix(desk, FEE)?;
        for (build, cause) in [
            ("gcc calls.c", "`total` seems to hold an inlined copy"),
            ("gcc alone.c -rdynamic -s", "inlined"),
            ("clang -g calls.c", "inlined it into `total`"),
            ("gcc -g -gz calls.c", "inlined it into `total`"),
        ] {
            desk.shell(&format!("{build} -O2 program.c -o program"))?;
            refused(desk, "", cause).context(build)?;
        }
        desk.shell("objcopy --only-keep-debug program program.debug; objcopy -g program stripped")?;
        let line = "stripped fix.o -o fixed --debug-file program.debug";
        expect_refusal(&mut patch(desk, line), "inlined it into `total`")?;
        succeed(&mut patch(desk, &format!("{line} --inexact fee")))?;
        assert!(desk.path("fixed.debug").exists());
        let said = messages(&mut patch(desk, "program fix.o -o fixed --inexact fee"))?;
        assert!(
            said.contains("warning") && said.contains("`total`"),
            "{said}"
        );
        assert_eq!(desk.run("./fixed")?, "101 50 51\n");

        // No copy is left once its host is replaced too, unless the old host is still called.
        fix(
            desk,
            &format!("{FEE} int total(int n) {{ return __real_total(n); }}"),
        )?;
        refused(desk, "", "`total`")?;
        fix(
            desk,
            &format!("{FEE} int total(int n) {{ return fee(n) + 100; }}"),
        )?;
        assert_eq!(output(desk, "")?, "150 50 51\n");
        let main = relace_harness::elf::Elf::read(&desk.path("fixed"))?.address("main")?;
        let line = desk.run(&format!("addr2line -e fixed {main:#x}"))?;
        assert!(line.contains("program.c:7"), "{line}");
        Ok(())
    })
}

#[test]
fn clones_and_folded_functions_are_refused() -> Result<()> {
    at_empty_desk(&["ld.lld"], |desk| {
        let program = r#"#include <stdio.h>
            __attribute__((noipa)) int left(int n) { return n * 3; }
            __attribute__((noipa)) int right(int n) { return n * 3; }
            __attribute__((noinline)) static int scaled(int n, int by) { printf("%d ", n); return n * by; }
            int main(int n, char **v) { printf("%d %d %d\n", left(n), right(n), scaled(n, 4)); }"#;
        desk.write("program.c", program)?;
        desk.shell("gcc -O3 -ffunction-sections -fuse-ld=lld -Wl,--icf=all program.c -o program")?;
        fix(desk, "int left(int n) { return 0; }")?;
        refused(desk, "", "`right` is the same code")?;
        fix(desk, "void spy(void) {}")?;
        refused(desk, "--before right=spy", "`left` is the same code")?;
        let both =
            r#"int left(int n) { return 0; } int right(int) __attribute__((alias("left")));"#;
        fix(
            desk,
            &format!("{both} int scaled(int n, int by) {{ return 0; }}"),
        )?;
        refused(desk, "", "only inlined or specialised copies of `scaled`")?;
        fix(desk, both)?;
        assert_eq!(output(desk, "")?, "1 0 0 4\n");

        // The clone, under the name that GCC would give it.
        let clone = r#"__attribute__((noipa)) int fixed(int) __asm__("scaled.constprop.0");
            int fixed(int n) { return n * 4; } int scaled(int n, int by) { return n * by; }
            int main(int n, char **v) { return fixed(n) + 1; }"#;
        desk.write("program.c", clone)?;
        desk.shell("gcc -O3 program.c -o program")?;
        fix(desk, "int scaled(int n, int by) { return 0; }")?;
        refused(
            desk,
            "",
            "`main` calls the compiler's copy `scaled.constprop",
        )
    })
}

#[test]
fn new_code_may_not_throw_at_a_caller_that_lost_its_handler() -> Result<()> {
    at_empty_desk(&["g++"], |desk| {
        let program = r#"#include <cstdio>
            #include <string>
            std::string name;
            extern "C" __attribute__((HOW)) int check(int n) { return n + name.size(); }
            int main(int n, char **) { try { return check(n); } catch (int) { std::puts("caught"); } }"#;
        desk.write("program.cpp", program)?;
        desk.write("fix.cpp", r#"extern "C" int check(int n) { throw n; }"#)?;
        desk.shell("g++ -O2 -fPIC -c fix.cpp; g++ -O2 -DHOW=noinline program.cpp -o program")?;
        refused(desk, "", "`main` was compiled for a function that cannot")?;
        desk.shell("g++ -O2 -DHOW=weak program.cpp -o program")?;
        assert_eq!(output(desk, "")?, "caught\n");
        Ok(())
    })
}

#[test]
fn damaged_debug_information_or_new_code_is_no_cause_for_a_panic() -> Result<()> {
    at_empty_desk(&[], |desk| {
        desk.write("program.c", INLINED)?;
        desk.write("alone.c", "int elsewhere(int n) { return n; }")?;
        desk.shell("gcc -O2 -g program.c alone.c -o program")?;
        fix(
            desk,
            "int total(int n) { char text[n]; gets(text); return atoi(text) ?: fee(n); }",
        )?;
        let mut random = fastrand::Rng::with_seed(1);
        let rounds = std::env::var("DAMAGE_ROUNDS").map_or(Ok(24), |it| it.parse())?;
        let victims = [
            ("program", ".debug_info"),
            ("program", ".debug_abbrev"),
            ("fix.o", ".text"),
            ("fix.o", ".rela.text"),
        ];
        let mut refusals = 0;
        for (name, section) in victims.into_iter().cycle().take(rounds) {
            let sound = std::fs::read(desk.path(name))?;
            let file = ElfFile64::<LittleEndian>::parse(&*sound)?;
            let (start, size) = file
                .section_by_name(section)
                .and_then(|it| it.file_range())
                .context(section)?;
            let mut bytes = sound.clone();
            for _ in 0..random.usize(1..6) {
                bytes[random.u64(start..start + size) as usize] = random.u8(..);
            }
            desk.write(name, bytes)?;
            let outcome = patch(
                desk,
                "program fix.o -o fixed --before fee=total --inexact fee",
            )
            .output()?;
            let said = String::from_utf8_lossy(&outcome.stderr);
            assert!(
                matches!(outcome.status.code(), Some(0 | 1)) && !said.contains("panicked"),
                "{said}"
            );
            refusals += usize::from(!outcome.status.success());
            desk.write(name, sound)?;
        }
        assert!(0 < refusals && refusals < rounds, "{refusals}");
        Ok(())
    })
}

#[test]
fn new_code_may_not_return_to_a_caller_that_ends_with_the_call() -> Result<()> {
    at_empty_desk(&[], |desk| {
        let program = r#"#include <stdio.h>
            #include <stdlib.h>
            __attribute__((noinline)) void quit(void) { puts("old"); exit(0); }
            int main(void) { quit(); puts("dropped"); }"#;
        desk.write("program.c", program)?;
        desk.shell("gcc -O2 -g program.c -o program")?;
        for body in ["", r#"puts("new");"#] {
            fix(desk, &format!("void quit(void) {{ {body} }}"))?;
            refused(desk, "", "the new code returns, and `main`")?;
        }
        fix(desk, r#"void quit(void) { puts("new"); exit(0); }"#)?;
        assert_eq!(output(desk, "")?, "new\n");
        Ok(())
    })
}
