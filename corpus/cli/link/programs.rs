//! Programs run under `relace link` as they do when lld links them.

use std::os::unix::process::ExitStatusExt;

use anyhow::Result;

use super::{archives, assert_holds, compile, compile_both, runs_as_if_linked, streams};
use crate::support::at_empty_desk;

#[test]
fn lua_zlib_and_sqlite_run_from_debians_archives() -> Result<()> {
    at_empty_desk(&["ld.lld"], |desk| {
        compile(desk, "main.c", include_str!("archives.c"), "-fPIE")?;
        let inputs = format!("main.o {} -lm", archives().join(" "));
        let output = runs_as_if_linked(desk, &inputs, "one --two ''")?;
        assert_holds(
            &output,
            &[
                "false\tcaught",
                "98709 bytes",
                "count(*)=103",
                "linked in memory",
            ],
        );
        Ok(())
    })
}

#[test]
fn threads_and_exceptions_work_in_both_models() -> Result<()> {
    at_empty_desk(&["g++", "ld.lld"], |desk| {
        for model in ["-fPIE", "-fPIC"] {
            compile_both(desk, "cpp", include_str!("threads.cpp"), model)?;
            assert_holds(
                &streams(desk, "relace link first.o second.o", 1)?.1,
                &["add -l stdc++"],
            );
            let output = runs_as_if_linked(desk, "first.o second.o -l stdc++", "")?;
            assert_holds(
                &output,
                &[
                    "8085001 1000 hello 164 3",
                    "host: 7\natexit\ndestroyed last",
                ],
            );
        }
        Ok(())
    })
}

#[test]
fn every_kind_of_symbol_binds_as_it_should() -> Result<()> {
    at_empty_desk(&["ld.lld"], |desk| {
        for flags in [
            "-fPIE",
            "-fPIC -fno-plt -ffunction-sections -fdata-sections",
            "-fPIC -mcmodel=large",
        ] {
            compile_both(
                desk,
                "c",
                include_str!("symbols.c"),
                &format!("-O1 -fcommon {flags}"),
            )?;
            let output = runs_as_if_linked(desk, "first.o second.o", "argument")?;
            assert_holds(
                &output,
                &["200\nconstructor, 2\n0 5 2 0 3\n4 1 1\n", "120 9\natexit"],
            );
        }
        Ok(())
    })
}

#[test]
fn every_model_of_thread_local_storage_works() -> Result<()> {
    let source = "
        #include <pthread.h>
        extern __thread int theirs;
        __thread int ours = 10;
        static __thread int first = 20, second;
        static void *count(void *result) {
            *(int *)result = ++ours + ++first + ++second + ++theirs;
            return 0;
        }
        int main(void) {
            int here, there;
            pthread_t thread;
            count(&here);
            pthread_create(&thread, 0, count, &there);
            pthread_join(thread, 0);
            return here == there ? here : 1;
        }";
    at_empty_desk(&[], |desk| {
        compile(
            desk,
            "theirs.c",
            "__thread int padding = 1, theirs = 8;",
            "-fPIC",
        )?;
        desk.run("gcc -shared theirs.o -o libtheirs.so")?;
        for model in [
            "-fPIE",
            "-fPIC",
            "-fPIC -ftls-model=initial-exec",
            "-fPIC -mtls-dialect=gnu2",
        ] {
            compile(desk, "main.c", source, &format!("-O2 {model}"))?;
            for theirs in ["theirs.o", "-L. -ltheirs", "libtheirs.so"] {
                streams(desk, &format!("relace link main.o {theirs}"), 42)?;
            }
        }
        Ok(())
    })
}

#[test]
fn archives_give_only_the_members_in_need_in_any_order() -> Result<()> {
    at_empty_desk(&["ar"], |desk| {
        let announce = |name| {
            format!(
                "int puts(const char *); __attribute__((constructor)) static void say(void) {{ puts(\"{name}\"); }}"
            )
        };
        compile(
            desk,
            "main.c",
            "int a(void); __attribute__((weak)) int unused(void); int main(void) { return a() + !unused; }",
            "",
        )?;
        compile(
            desk,
            "a.c",
            "int b(void); int a(void) { return b() + 1; }",
            "",
        )?;
        compile(desk, "b.c", "int c(void); int b(void) { return c(); }", "")?;
        compile(
            desk,
            "c.c",
            &format!("{} int c(void) {{ return 40; }}", announce("c")),
            "",
        )?;
        compile(desk, "rival.c", "int c(void) { return 0; }", "")?;
        compile(
            desk,
            "unused.c",
            &format!("{} int unused(void) {{ return 0; }}", announce("unused")),
            "",
        )?;
        desk.run("ar rcs libone.a unused.o c.o a.o")?;
        desk.run("ar rcs libtwo.a rival.o b.o")?;
        assert_eq!(
            streams(desk, "relace link libone.a libtwo.a main.o", 42)?.0,
            "c\n"
        );
        assert_eq!(
            streams(desk, "relace link main.o -L . -l one -l:libtwo.a", 42)?.0,
            "c\n"
        );
        assert_eq!(
            streams(desk, "relace link main.o libtwo.a libone.a", 2)?.0,
            ""
        );
        assert_eq!(
            streams(
                desk,
                "relace link main.o libtwo.a --whole-archive libone.a",
                41
            )?
            .0,
            "unused\nc\n"
        );
        Ok(())
    })
}

#[test]
fn the_ends_of_sections_have_their_usual_names() -> Result<()> {
    let source = r#"
        #include <stdio.h>
        extern char __executable_start[], etext[], _etext[], edata[], __bss_start[], end[], _end[];
        typedef void (*routine)(void);
        extern routine __init_array_start[], __init_array_end[], __fini_array_start[], __fini_array_end[];
        extern routine __preinit_array_start[], __preinit_array_end[];
        int data = 1, zeros[100];
        __attribute__((constructor)) static void first(void) { zeros[0]++; }
        __attribute__((constructor)) static void second(void) { zeros[0]++; }
        __attribute__((destructor)) static void last(void) {}
        static int holds(routine *from, routine *to, routine wanted) {
            int count = 0;
            for (; from != to; from++) count += *from == wanted;
            return count;
        }
        int main(void) {
            void *rising[] = {__executable_start, main, etext, _etext, &data, &data + 1, edata,
                              __bss_start, zeros, zeros + 100, end, _end};
            for (int index = 1; index < 12; index++) if (rising[index - 1] > rising[index]) return index;
            printf("%d %d %d %d %ld\n", holds(__init_array_start, __init_array_end, first),
                   holds(__init_array_start, __init_array_end, second),
                   holds(__fini_array_start, __fini_array_end, last), zeros[0],
                   __preinit_array_end - __preinit_array_start);
            return 42;
        }"#;
    at_empty_desk(&["ld.lld"], |desk| {
        for model in ["-fPIE", "-fPIC"] {
            compile(desk, "main.c", source, model)?;
            assert_eq!(runs_as_if_linked(desk, "main.o", "")?, "1 1 1 2 0\n");
        }
        Ok(())
    })
}

#[test]
fn another_entry_or_none_at_all() -> Result<()> {
    at_empty_desk(&[], |desk| {
        compile_both(desk, "c", include_str!("symbols.c"), "-fcommon")?;
        streams(desk, "relace link first.o second.o --entry other_start", 7)?;
        streams(
            desk,
            "relace link first.o second.o -e hidden --no-dead-strip",
            3,
        )?;
        assert_eq!(desk.run("relace link first.o second.o --no-run")?, "");
        Ok(())
    })
}

#[test]
fn the_process_is_as_a_program_expects_it() -> Result<()> {
    let source = r#"
        #include <pthread.h>
        #include <signal.h>
        #include <stdio.h>
        #include <string.h>
        #include <unistd.h>
        static char untouched[1 << 30];
        static void *later(void *unused) { usleep(1000); puts("outlived main"); return 0; }
        int main(int count, char **arguments) {
            char line[4096];
            FILE *maps = fopen("/proc/self/maps", "r");
            while (fgets(line, sizeof line, maps)) if (strstr(line, " rwx")) return 1;
            if (signal(SIGPIPE, SIG_DFL) != SIG_DFL || untouched[count]) return 2;
            if (count > 1) *(volatile char *)main = 0;
            pthread_t thread;
            pthread_create(&thread, 0, later, 0);
            pthread_exit(0);
        }
        __thread int needs_a_carrier;"#;
    at_empty_desk(&[], |desk| {
        compile(desk, "main.c", source, "")?;
        assert_eq!(
            desk.run("relace link main.o --no-dead-strip")?,
            "outlived main\n"
        );
        let status = desk
            .command("relace link main.o -- write-to-code")
            .output()?
            .status;
        assert!(
            status.signal() == Some(11) || status.code() == Some(139),
            "{status}"
        );
        Ok(())
    })
}

#[test]
fn code_that_is_not_position_independent_goes_to_low_addresses() -> Result<()> {
    at_empty_desk(&[], |desk| {
        let source = "int puts(const char *); int main(void) { puts(\"low\"); return 42; }";
        compile(desk, "main.c", source, "-O2 -fno-pic")?;
        assert_eq!(streams(desk, "relace link main.o", 42)?.0, "low\n");
        Ok(())
    })
}
