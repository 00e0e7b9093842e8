//! Exported functions keep their names in all of their new code, and bind as they did.

use anyhow::{Context, Result};
use relace_harness::relace::WORST_LAYOUT;

use crate::support::{Desk, at_empty_desk};

const VERSIONS: &str =
    "OLD { global: branches; address_of_branches; chosen; versioned; local: *; };
    NEW { global: versioned; } OLD;";

/// Builds `libnamed.so` and `user`, and rewrites the library with a fragment for each block.
/// Returns what the program printed before, which it must print again.
fn rewrite_library(desk: &Desk, compiler: &str, flags: &str) -> Result<String> {
    desk.write("library.c", include_str!("library.c"))?;
    desk.write("user.c", include_str!("user.c"))?;
    desk.write("versions", VERSIONS)?;
    desk.shell(&format!(
        "{compiler} -O1 -shared -fPIC {flags} library.c -o libnamed.so
         {compiler} user.c -o user -L. -lnamed -Wl,-rpath,$PWD"
    ))?;
    let printed = desk.run("./user")?;
    for line in [
        "branches tells 2",
        "nobody tells",
        "branches is the same: 1 1 1",
    ] {
        assert!(printed.contains(line), "{printed}");
    }
    let list = "nm -D --just-symbols libnamed.so";
    let (library, names) = (desk.path("libnamed.so"), desk.run(list)?);
    let flags = [WORST_LAYOUT, &["--verify"]].concat();
    let report = desk.relace.rewrite(&library, &library, &flags)?;
    let split = report.functions.iter().find(|it| it.name == "branches");
    assert!(split.context("no such function")?.fragments > 2);
    assert_eq!(desk.run(list)?, names);
    assert_eq!(desk.run("./user")?, printed);
    desk.run("strip libnamed.so")?;
    assert_eq!(desk.run("./user")?, printed);
    Ok(printed)
}

#[test]
fn glibc_names_each_fragment_and_linkers_see_no_change() -> Result<()> {
    at_empty_desk(&["ld.gold", "ld.lld", "mold"], |desk| {
        for flags in [
            "-Wl,-q,--hash-style=sysv",
            "-Wl,-q,--hash-style=both",
            "-s -fuse-ld=lld",
        ] {
            let flags = format!("{flags} -Wl,--version-script=versions");
            let printed = rewrite_library(desk, "gcc", &flags).context(flags)?;
            assert!(printed.contains("versioned tells 11"), "{printed}");
        }
        let (printed, imports) = (desk.run("./user")?, desk.run("nm -D user")?);
        desk.run("gcc -c user.c")?;
        for linker in ["bfd", "gold", "lld", "mold"] {
            desk.shell(&format!(
                "gcc -fuse-ld={linker} -Wl,--fatal-warnings user.o -o again -L. -lnamed -Wl,-rpath,$PWD"
            ))?;
            assert_eq!(desk.run("./again")?, printed, "{linker}");
            let new_imports = desk.run("nm -D again")?;
            for import in [" U branches@OLD\n", " U versioned@NEW\n", " U chosen@OLD\n"] {
                assert!(
                    imports.contains(import) && new_imports.contains(import),
                    "{linker}"
                );
            }
        }
        Ok(())
    })
}

#[test]
fn musl_names_each_fragment() -> Result<()> {
    at_empty_desk(&["musl-gcc"], |desk| {
        for flags in ["-s -Wl,--hash-style=gnu", "-Wl,-q,--hash-style=sysv"] {
            rewrite_library(desk, "musl-gcc", flags).context(flags)?;
        }
        Ok(())
    })
}

/// What gdb prints when it runs `new` under these commands.
fn debug(desk: &Desk, commands: &[&str]) -> Result<String> {
    let commands: String = commands.iter().map(|it| format!(" -ex '{it}'")).collect();
    desk.run(&format!("gdb -q -nx -batch {commands} ./new"))
}

#[test]
fn gdb_stops_in_and_names_the_new_code_of_a_stripped_program() -> Result<()> {
    at_empty_desk(&["gdb"], |desk| {
        let source = "__attribute__((noipa)) int crash(int *place, int n) {
                if (n > 5) *(volatile int *)place = n; return n; }
            int main(int n, char **words) { return crash(0, n + 7) + 1; }";
        desk.write("app.c", source)?;
        desk.run("gcc -O1 -s -rdynamic app.c -o app")?;
        (desk.relace).rewrite(&desk.path("app"), &desk.path("new"), WORST_LAYOUT)?;
        // It stops once, at the new entry, and then crashes in another fragment.
        let printed = debug(desk, &["break crash", "run", "continue", "backtrace"])?;
        for words in ["Breakpoint 1, ", "SIGSEGV", " in crash.cold", " in main"] {
            let printed = printed
                .replace("[cold]", ".cold")
                .replace(" .cold", ".cold");
            assert!(printed.contains(words), "{words}: {printed}");
        }
        desk.run("strip new")?;
        let commands = [
            "break crash",
            "run",
            "delete",
            "continue",
            "backtrace",
            "info symbol $pc",
        ];
        let printed = debug(desk, &commands)?;
        for words in [
            "Breakpoint 1.",
            " in main ()",
            "crash in section .text.cold",
        ] {
            assert!(printed.contains(words), "{words}: {printed}");
        }
        Ok(())
    })
}

#[test]
fn perf_names_the_new_code_of_a_stripped_library() -> Result<()> {
    at_empty_desk(&["perf"], |desk| {
        let library = "volatile long sum; char zeros[1 << 20];
            void spin(void) { for (long i = 0; i < 30000000; i++) if (i % 3) sum += i; }";
        desk.write("library.c", library)?;
        desk.write("app.c", "void spin(void); int main() { spin(); }")?;
        desk.shell(
            "gcc -O1 -s -shared -fPIC library.c -o libspin.so
             gcc app.c -o app -L. -lspin -Wl,-rpath,$PWD",
        )?;
        let library = desk.path("libspin.so");
        desk.relace.rewrite(&library, &library, WORST_LAYOUT)?;
        desk.run("perf record -o perf.data -N -e cpu-clock:u -F 5000 ./app")?;
        let printed = desk.run("perf script -i perf.data -F ip,sym,dso")?;
        let samples = Vec::from_iter(printed.lines().filter(|it| it.contains("libspin.so")));
        assert!(
            samples.iter().any(|it| it.contains(" spin.cold.")),
            "{printed}"
        );
        let named = samples.iter().filter(|it| it.contains(" spin"));
        assert!(named.count() * 10 > samples.len() * 9, "{printed}");
        Ok(())
    })
}

#[test]
fn a_breakpoint_fires_in_an_old_body_that_is_too_short_for_a_jump() -> Result<()> {
    at_empty_desk(&["gdb"], |desk| {
        let source = "__attribute__((noipa)) int brief(void) { return 0; }
            int (*volatile pointer)(void) = brief;
            int main() { return brief() + pointer() + pointer(); }";
        desk.write("app.c", source)?;
        desk.run("gcc -O2 -fcf-protection=none app.c -o app")?;
        desk.run("relace app -o new -lite=0")?;
        let printed = debug(
            desk,
            &["break brief", "ignore 1 9", "run", "info breakpoints"],
        )?;
        assert!(printed.contains("already hit 3 times"), "{printed}");
        Ok(())
    })
}
