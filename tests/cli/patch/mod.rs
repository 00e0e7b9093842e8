//! `relace patch`.

use std::fs;
use std::io::{Write, stderr};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use relace_harness::elf::Elf;
use relace_harness::process::{command, run_program, stdout_of, succeed};
use relace_harness::relace::Relace;
use relace_harness::tools;
use tempfile::TempDir;

use crate::case::{expect_refusal, messages};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/patch");
const PATCHED: &str = "\
first 1 1
second 1 1
price 320 330
tiny 42 steps 44
spy 1 6 8 1 4
many 204.25
trusting 7.5
unwound
caught from the binary
unwound
caught from the patch
";

struct Workshop {
    folder: TempDir,
    relace: Relace,
}

fn with_tools(tools: &[&str], test: impl FnOnce(&Workshop) -> Result<()>) -> Result<()> {
    if let Some(excuse) = tools::excuse(tools.to_vec()) {
        return Ok(writeln!(stderr(), "skipping a test of patch: {excuse}")?);
    }
    test(&Workshop {
        folder: tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?,
        relace: Relace::locate(option_env!("CARGO_BIN_EXE_relace"))?,
    })
}

impl Workshop {
    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A shell command in the folder, in which `$S` is this test's.
    fn shell(&self, script: &str) -> Command {
        let mut shell = command("sh");
        shell
            .args(["-ec", script])
            .env("S", SOURCES)
            .current_dir(&self.folder);
        shell
    }

    fn patch(&self, arguments: &str) -> Command {
        let mut relace = command(&self.relace.path);
        relace
            .arg("patch")
            .args(arguments.split(' '))
            .current_dir(&self.folder);
        relace
    }

    fn expect(&self, program: &str, expected: &str) -> Result<()> {
        let printed = run_program(&self.path(program))?;
        assert_eq!(printed, expected);
        Ok(())
    }
}

#[test]
fn functions_are_replaced_and_hooked_in_every_kind_of_program() -> Result<()> {
    with_tools(&["g++", "ld.lld", "readelf", "strip"], |it| {
        succeed(&mut it.shell("g++ -O2 -fPIE -c $S/program.cpp; g++ -O2 -fPIC -c $S/fix.cpp"))?;
        for link in [
            "-pie",
            "-pie -Wl,--emit-relocs -fuse-ld=lld",
            "-pie -rdynamic -s -Wl,-z,now,-z,pack-relative-relocs",
            "-no-pie -Wl,--emit-relocs",
            "-static",
        ] {
            succeed(&mut it.shell(&format!("g++ program.o -o program {link}")))?;
            let said = messages(&mut it.patch("program fix.o -o fixed --before many=spy"))
                .context(link)?;
            assert!(
                said.contains("replaced  price") && said.contains("inlined"),
                "{said}"
            );
            assert_eq!(
                said.contains("getenv, from libc.so.6"),
                link != "-static",
                "{said}"
            );
            it.expect("fixed", PATCHED).context(link)?;
            let complaints =
                succeed(&mut it.shell("readelf -aW fixed; strip fixed -o stripped"))?.stderr;
            assert_eq!(String::from_utf8(complaints)?, "", "{link}");
            it.expect("stripped", PATCHED).context(link)?;
        }
        let (before, after) = (
            Elf::read(&it.path("program"))?,
            Elf::read(&it.path("fixed"))?,
        );
        after.check_structure(&before)?;
        assert_ne!(after.address("__real_price")?, after.address("price")?);

        // A hook runs before a replacement, and may throw.
        succeed(&mut it.patch("program fix.o -o fixed --before many=spy --before risky=veto"))?;
        it.expect("fixed", &PATCHED.replace("the binary", "the hook"))
    })
}

/// The old functions return an argument where it is, so their callers might be keeping a value there.
#[test]
fn results_survive_the_wrapper_and_statics_shadow_no_library() -> Result<()> {
    with_tools(&["gcc"], |it| {
        let pair = "struct pair { long a, b; };\n";
        let program = r#"#include <stdio.h>
            int calls; static volatile int time = 3;
            __attribute__((noipa)) double scale(double x) { calls++; return x; }
            __attribute__((noipa)) struct pair make(long a, long z, long b) { return (struct pair){a + z, b}; }
            int main(void) { struct pair p = make(1, 2, time); printf("%g %ld %ld\n", scale(2.5), p.a, p.b); return 42; }"#;
        let fix = "#include <time.h>
            double scale(double x) { return x * 10; }
            struct pair make(long a, long z, long b) { return (struct pair){time(0) > 0, 200}; }";
        fs::write(it.path("program.c"), [pair, program].concat())?;
        fs::write(it.path("fix.c"), [pair, fix].concat())?;
        succeed(&mut it.shell("gcc -O2 program.c -o program; gcc -O2 -fPIC -c fix.c"))?;
        it.expect("program", "2.5 3 3\n")?;
        succeed(&mut it.patch("program fix.o -o fixed"))?;
        it.expect("fixed", "25 1 200\n")
    })
}

/// The program has its own copy of the library's variables.
#[test]
fn a_library_is_patched_under_its_program() -> Result<()> {
    with_tools(&["g++"], |it| {
        succeed(&mut it.shell(
            "g++ -O2 -fPIC -shared -s -Dmain=run $S/program.cpp -o libprogram.so
             g++ -O2 -fPIC -c $S/fix.cpp
             echo 'extern \"C\" int total; int run(); int main() { total = 0; return run(); }' >main.cpp
             g++ -no-pie -fno-pic main.cpp -o main -L. -lprogram '-Wl,-rpath,$ORIGIN'",
        ))?;
        succeed(&mut it.patch("libprogram.so fix.o -o libprogram.so --before many=spy"))?;
        it.expect("main", &PATCHED.replace("320 330", "20 30"))
    })
}

#[test]
fn what_cannot_be_reached_is_named() -> Result<()> {
    with_tools(&["g++"], |it| {
        succeed(&mut it.shell("g++ -O2 $S/program.cpp -o program"))?;
        let attempt = |source: &str, flags: &str, more: &str| -> Result<Command> {
            fs::write(it.path("bad.c"), source)?;
            succeed(&mut it.shell(&format!("gcc -O2 -w -c bad.c {flags}")))?;
            Ok(it.patch(&format!("program bad.o -o fixed{more}")))
        };
        let stream = "extern long stderr; long price(void) { return stderr; }";
        for (source, flags, more, cause) in [
            (
                "int other(void) { return 1; }",
                "",
                "",
                "none of its functions",
            ),
            (
                "void spy(void) {}",
                "",
                " --before missing=spy",
                "no function of that name",
            ),
            (
                "void spy(void) {}",
                "",
                " --before printf=spy",
                "only imports",
            ),
            (
                "int total; int price(void) { return total; }",
                "",
                "",
                "declare that extern",
            ),
            (
                "__thread int n; int price(void) { return n++; }",
                "",
                "",
                "thread-local",
            ),
            (
                "char *price(void) { return \"text\"; }",
                "-fno-pic",
                "",
                "-fPIC",
            ),
            (
                stream,
                "-fPIE",
                "",
                "where `stderr` is; compile the patch with -fPIC",
            ),
        ] {
            expect_refusal(&mut attempt(source, flags, more)?, cause)?;
        }
        expect_refusal(&mut it.patch("program bad.c -o fixed"), "bad.c")?;
        let unlinked =
            attempt("int price(void) { return deflate() + crc32(); }", "", "")?.output()?;
        let message = String::from_utf8(unlinked.stderr)?;
        for words in [
            "deflate",
            "crc32",
            "libraries that the binary already loads",
        ] {
            assert!(
                !unlinked.status.success() && message.contains(words),
                "{message}"
            );
        }
        assert!(!it.path("fixed").exists());

        fs::write(
            it.path("inlined.c"),
            "int twice(int n) { return 2 * n + n * n; } int main(int n) { return twice(n); }",
        )?;
        succeed(&mut it.shell("gcc -O2 -w inlined.c -o program"))?;
        let said = messages(&mut attempt("int twice(void) { return 0; }", "", "")?)?;
        assert!(said.contains("nothing calls `twice`"), "{said}");
        Ok(())
    })
}

#[test]
fn stock_python_and_zlib_still_do_their_work() -> Result<()> {
    with_tools(&["gcc", "python3.11"], |it| {
        succeed(
            &mut it.shell("gcc -O2 -fPIC -c $S/zlib.c $S/../../../corpus/workloads/python_patch.c"),
        )?;
        succeed(&mut it.patch(
            "/usr/bin/python3.11 python_patch.o -o python --before PyList_Sort=before_sort",
        ))?;
        succeed(&mut it.patch("/usr/lib/x86_64-linux-gnu/libz.so.1 zlib.o -o libz.so.1 --before deflate=before_deflate"))?;
        let script = "import ctypes, json, zlib
text = json.dumps({str(n): [n] * 9 for n in range(999)}, sort_keys=True).encode()
for level in range(3): assert zlib.decompress(zlib.compress(text, level)) == text
version = ctypes.CDLL('libz.so.1').zlibVersion
version.restype = ctypes.c_char_p
print(int(version().split()[-1]) >= 3, flush=True)";
        let mut python = command(it.path("python"));
        python.env("PYTHONHOME", "/usr").env("PATCH_REPORT", "1");
        python
            .env("LD_LIBRARY_PATH", it.folder.path())
            .args(["-c", script]);
        assert_eq!(stdout_of(&mut python)?, "True\nboth patches ran\n");
        Ok(())
    })
}
