//! A program shares its process with Relace and its libraries. It runs as if it did not, or is refused.

use anyhow::Result;
use relace_harness::process::expect_exit;

use super::{compile, runs_as_if_linked};
use crate::support::{Desk, at_empty_desk, expect_refusal};

/// Builds `source` into the shared library `libSTEM.so`.
fn library(desk: &Desk, name: &str, source: &str) -> Result<()> {
    compile(desk, name, source, "-fPIC -fno-builtin")?;
    let (stem, _) = name.split_once('.').unwrap();
    let line = format!("gcc -shared {stem}.o -o lib{stem}.so");
    desk.run(&line).map(drop)
}

#[test]
fn a_symbol_that_a_library_would_take_from_elsewhere_is_refused() -> Result<()> {
    at_empty_desk(&[], |desk| {
        library(
            desk,
            "back.c",
            "int answer(void); int ask(void) { return answer(); }",
        )?;
        library(
            desk,
            "own.c",
            "int answer(void) { return 1; } int ask(void) { return answer(); }",
        )?;
        library(desk, "heap.c", "void free(void *pointer) {}")?;
        let answer = "int answer(void) { return 42; }";
        for (source, libraries, cause) in [
            (
                "void free(void *pointer) {}",
                "",
                "libc.so.6 would not get the linked `free`",
            ),
            (
                "__attribute__((weak)) int optind = 2;",
                "",
                "the linked `optind`",
            ),
            (
                answer,
                "libback.so",
                "libback.so would not get the linked `answer`",
            ),
            (
                answer,
                "libown.so",
                "libown.so would not get the linked `answer`",
            ),
            ("", "libback.so", "calls `answer`, which nothing defines"),
            ("", "libheap.so", "the `free` of libheap.so"),
        ] {
            compile(
                desk,
                "main.c",
                &format!("{source} int main(void) {{ return 0; }}"),
                "",
            )?;
            expect_refusal(
                &mut desk.command(&format!("relace link main.o {libraries}")),
                cause,
            )?;
        }
        Ok(())
    })
}

#[test]
fn libraries_are_searched_in_order_and_share_inline_variables() -> Result<()> {
    at_empty_desk(&["g++", "ld.lld"], |desk| {
        let shared = "inline int &count() { static int it; return it; }
                      inline thread_local int depth;\n";
        let first = r#"void bump() { count() += 10, depth++; }
            extern "C" int rand() { return 7; } int which() { return 1; }"#;
        library(desk, "first.cpp", &[shared, first].concat())?;
        compile(desk, "second.cpp", "int which() { return 2; }", "")?;
        desk.run("ar rc libsecond.a second.o")?;
        let main = r#"void bump(); int which(); extern "C" int rand(), printf(const char *, ...);
            int main() { count()++, bump(); printf("%d %d %d %d\n", count(), depth, rand(), which()); return 42; }"#;
        compile(desk, "main.cpp", &[shared, main].concat(), "-fPIC")?;
        let printed = |inputs| runs_as_if_linked(desk, inputs, "");
        assert_eq!(printed("main.o ./libfirst.so libsecond.a")?, "11 1 7 1\n");
        assert_eq!(printed("main.o libsecond.a ./libfirst.so")?, "11 1 7 2\n");
        Ok(())
    })
}

#[test]
fn a_program_finds_its_header_its_signals_and_its_kind_of_stack() -> Result<()> {
    at_empty_desk(&["ld.lld", "clang"], |desk| {
        let header = r#"#define _GNU_SOURCE
            #include <link.h>
            #include <sys/auxv.h>
            #include <stdio.h>
            extern const Elf64_Ehdr __ehdr_start; extern char __executable_start[]; int data = 1;
            int flags_at(void *it) {
                const char *base = (const char *)&__ehdr_start;
                const Elf64_Phdr *segment = (const void *)(base + __ehdr_start.e_phoff);
                for (int left = __ehdr_start.e_phnum; left--; segment++)
                    if (segment->p_type == PT_LOAD && (char *)it - base - segment->p_vaddr < segment->p_memsz)
                        return segment->p_flags;
                return -1;
            }
            int is_own(struct dl_phdr_info *it, size_t size, void *data) {
                return 1 + (it->dlpi_addr == (size_t)&__ehdr_start && (size_t)it->dlpi_phdr == getauxval(AT_PHDR));
            }
            int main(void) {
                Dl_info info;
                printf("%d %d ", dl_iterate_phdr(is_own, 0), dladdr(&data, &info) && info.dli_fbase == &__ehdr_start);
                printf("%.3s %d %d\n", __executable_start + 1, flags_at(main), flags_at(&data));
                return 42;
            }"#;
        desk.write("header.c", header)?;
        desk.run("clang -c -fPIC -Wa,--crel,--allow-experimental-crel header.c")?;
        assert_eq!(runs_as_if_linked(desk, "header.o", "")?, "2 1 ELF 5 6\n");

        let source =
            "#include <signal.h>\nint main(void) { return signal(SIGPIPE, SIG_DFL) == SIG_IGN; }";
        compile(desk, "pipe.c", source, "")?;
        for (script, status) in [("trap '' PIPE", 1), (":", 0)] {
            let mut shell = desk.command("sh -c");
            shell.arg(format!("{script}; exec \"$0\" link pipe.o"));
            expect_exit(shell.arg(&desk.relace.path), status)?;
        }

        let nested = "int apply(int (*it)(int)) { return it(41); }
            int main(int count) { int add(int n) { return n + count; } return apply(add); }";
        compile(desk, "nested.c", nested, "-w")?;
        let outcome = desk.command("relace link nested.o").output()?;
        let said = String::from_utf8(outcome.stderr)?;
        // A newer glibc cannot make a stack executable once the process runs.
        assert!(
            outcome.status.code() == Some(42) || said.contains("needs an executable stack"),
            "{said}"
        );
        Ok(())
    })
}

#[test]
fn a_program_starts_with_no_error_and_no_signal_stack() -> Result<()> {
    at_empty_desk(&[], |desk| {
        let source = r#"#include <errno.h>
            #include <signal.h>
            #include <stdio.h>
            int main(void) {
                stack_t stack;
                sigaltstack(0, &stack);
                printf("%d %d\n", errno, stack.ss_flags == SS_DISABLE);
            }"#;
        compile(desk, "fresh.c", source, "")?;
        assert_eq!(desk.run("relace link fresh.o -l m")?, "0 1\n");
        Ok(())
    })
}
