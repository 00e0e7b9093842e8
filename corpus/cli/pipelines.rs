//! The command lines of projects that use BOLT, unchanged, through `relace shims`.

use anyhow::Result;
use relace_harness::process::{stdout_of, succeed};
use relace_harness::tools;

use crate::support::{Desk, at_desk, expect_refusal, record_stack};

const CPYTHON_3_12: &str = "-update-debug-sections -reorder-blocks=ext-tsp \
    -reorder-functions=hfsort+ -split-functions -icf=1 -inline-all -split-eh \
    -reorder-functions-use-hot-size -peepholes=none -jump-tables=aggressive -inline-ap \
    -indirect-call-promotion=all -dyno-stats -use-gnu-stack -frame-opt=hot";
const CPYTHON_COMMON: &str = "-update-debug-sections \
    -skip-funcs=_PyEval_EvalFrameDefault,sre_ucs1_match/1,sre_ucs2_match/1,sre_ucs4_match/1";
const STANDALONE_COMMON: &str = "-update-debug-sections \
    '-skip-funcs=RC4_options/1,sha256_update/.*,sha512_update/.*,PyBlake2_blake2b_compress/.*,\
    PyBlake2_blake2s_compress/.*,update_block.*'";
const RUSTC: &str = "-reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions \
    -split-strategy=cdsplit -split-all-cold -jump-tables=move -icf=all -update-debug-sections \
    -dyno-stats";
const CARGO_PGO: &str = "-reorder-blocks=ext-tsp -reorder-functions=hfsort -split-functions=2 \
    -split-all-cold -jump-tables=move -use-gnu-stack -split-eh -lite=1 -icf=1 -relocs \
    -update-debug-sections -dyno-stats";
const CLANG: &str = "-reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions \
    -split-all-cold -split-eh -dyno-stats -use-gnu-stack -update-debug-sections";

/// Gives `test` the shims, `app` with debug information, and `user` with its library `libspin.so`.
fn with_shims(test: impl FnOnce(&Desk) -> Result<()>) -> Result<()> {
    at_desk(&["nm", "readelf"], |desk| {
        desk.build("-g -fno-reorder-blocks-and-partition -fno-pie -no-pie -o app")?;
        desk.build("-g -shared -fPIC -DLIBRARY -Wl,-znow -o libspin.so")?;
        desk.build("-DUSER -L. -lspin -Wl,-rpath,$ORIGIN -o user")?;
        desk.run("relace shims shims")?;
        test(desk)
    })
}

/// Runs `script`, which leaves `file` optimised, and checks that `program` works as before.
fn check(desk: &Desk, [file, program]: [&str; 2], script: &str) -> Result<()> {
    let expected = desk.run(&format!("./{program}"))?;
    let path = tools::search_path_after(&desk.path("shims"));
    let mut shell = desk.command("sh -ec");
    shell.arg(format!("mkdir work; cp {file} original\n{script}"));
    succeed(
        shell
            .env("PATH", path)
            .env("BIN", file)
            .env("RUN", format!("./{program}")),
    )?;
    assert_eq!(desk.run(&format!("./{program}"))?, expected, "{script}");

    let symbols = desk.run(&format!("nm {file}"))?;
    let address = |name| {
        symbols
            .lines()
            .find_map(|it| it.strip_suffix(name))
            .unwrap()
    };
    let hot = address(" W __hot_start")..address(" W __hot_end");
    assert!(hot.contains(&address(" T walk")), "{script}");
    let headers = desk.run(&format!("readelf -WSl -p .note.bolt_info {file}"))?;
    assert!(headers.contains("BOLT revision: relace"), "{script}");
    // Sections that are reused keep their names.
    let supersedes = !script.contains("--use-old-text");
    for mark in [".bolt.org.text", ".bolt.org.eh_frame"] {
        assert_eq!(headers.contains(mark), supersedes, "{mark}: {script}");
    }
    let stack = headers.lines().find(|line| line.contains("GNU_STACK"));
    assert!(stack.is_some_and(|it| it.contains(" RW ")), "{script}");
    let tidy = format!("rm -rf work {file}.* *.fdata; mv original {file}");
    desk.shell(&tidy)
}

const APP: [&str; 2] = ["app", "app"];
const LIBRARY: [&str; 2] = ["libspin.so", "user"];

#[test]
fn cpython_and_its_relatives() -> Result<()> {
    let main = CPYTHON_3_12.replace("hfsort+", "cdsort");
    let standalone =
        (main.replace("-icf=1", "-icf=safe")).replace("-use-gnu-stack", "-split-strategy=cdsplit");
    let pyston = format!("{CPYTHON_3_12} -reorder-blocks=cache+ -split-functions=3 -peepholes=all");
    with_shims(|desk| {
        for (common, apply) in [
            ("", CPYTHON_3_12),
            (CPYTHON_COMMON, &main),
            (STANDALONE_COMMON, &standalone),
            ("", &pyston),
        ] {
            let script = format!(
                "llvm-bolt $BIN -instrument -instrumentation-file-append-pid \
                     -instrumentation-file=$PWD/$BIN.bolt -o $BIN.bolt_inst {common}
                 mv $BIN $BIN.prebolt; mv $BIN.bolt_inst $BIN; $RUN
                 merge-fdata $BIN.*.fdata > $BIN.fdata
                 llvm-bolt $BIN.prebolt -o $BIN.bolt -data=$BIN.fdata {common} {apply}
                 mv $BIN.bolt $BIN"
            );
            check(desk, APP, &script)?;
            check(desk, LIBRARY, &script)?;
        }
        Ok(())
    })
}

#[test]
fn rustc_and_julia() -> Result<()> {
    with_shims(|desk| {
        let rustc = format!(
            "touch work/tmp; shims/llvm-bolt -instrument $BIN \
                 --instrumentation-file=$PWD/work/prof.fdata --instrumentation-file-append-pid -o work/tmp
             cp work/tmp $BIN; $RUN
             shims/merge-fdata work/prof.fdata* > work/LLVM-bolt.profdata
             shims/llvm-bolt original -data work/LLVM-bolt.profdata -o $BIN {RUSTC}"
        );
        check(desk, LIBRARY, &rustc)?;
        for last in ["", "--use-old-text"] {
            let apply = RUSTC.replace("-icf=all", "-icf=1");
            let julia = format!(
                "llvm-bolt original -o $BIN --instrument --instrumentation-file-append-pid \
                     --instrumentation-file=$PWD/work/prof -no-huge-pages
                 $RUN; merge-fdata work/prof.*.fdata > work/merged
                 llvm-bolt original -data work/merged -o $BIN {apply} -no-huge-pages \
                     '-skip-funcs=.*apply_cl.*' {last}"
            );
            check(desk, LIBRARY, &julia)?;
        }
        Ok(())
    })
}

#[test]
fn cargo_pgo() -> Result<()> {
    with_shims(|desk| {
        let train = "llvm-bolt -instrument $BIN --instrumentation-file-append-pid \
                         --instrumentation-file $PWD/work/profile -o work/out -update-debug-sections
                     work/out; merge-fdata work/*.fdata > work/merged.profdata";
        for data in ["-data work/merged.profdata", ""] {
            check(
                desk,
                APP,
                &format!("{train}\nllvm-bolt original {data} -o $BIN {CARGO_PGO}"),
            )?;
        }
        Ok(())
    })
}

#[test]
fn clang_by_each_method() -> Result<()> {
    with_shims(|desk| {
        let instrument = format!(
            "llvm-bolt $BIN -o work/inst -instrument --instrumentation-file-append-pid \
                 --instrumentation-file=$PWD/work/prof.fdata
             LD_PRELOAD=$PWD/work/inst $RUN
             merge-fdata -o prof.fdata work/*.fdata
             llvm-bolt original -o $BIN -data prof.fdata {CLANG} ''"
        );
        check(desk, LIBRARY, &instrument)?;
        desk.build("-g -o app")?;
        record_stack(desk)?;
        for (aggregate, last) in [("-ba", "-ba"), ("", "''")] {
            let script = format!(
                "for run in 1 2; do
                     llvm-bolt $BIN --aggregate-only --profile-format=yaml {aggregate} \
                         -p stack.data -o work/$run.perf.data.fdata
                 done
                 merge-fdata -o prof.fdata work/*.fdata
                 llvm-bolt original -o $BIN -data prof.fdata {CLANG} {last}"
            );
            check(desk, APP, &script)?;
        }
        Ok(())
    })
}

#[test]
fn the_tutorial_and_the_kernel_guide() -> Result<()> {
    with_shims(|desk| {
        desk.build("-o app")?;
        record_stack(desk)?;
        desk.write(
            "kernel-flags",
            "--dyno-stats --eliminate-unreachable=0 --reorder-blocks=ext-tsp\n\
             --simplify-conditional-tail-calls=0 --skip-funcs=main --split-functions\n",
        )?;
        let convert = "perf2bolt $BIN -p stack.data -o X.fdata -w work/X.yaml";
        for flags in ["-b work/X.yaml", "-data=X.fdata @kernel-flags"] {
            check(
                desk,
                APP,
                &format!("{convert}; llvm-bolt original -o $BIN {flags}"),
            )?;
        }
        Ok(())
    })
}

#[test]
fn shims_replace_only_links_to_relace() -> Result<()> {
    at_desk(&[], |desk| {
        for _ in 0..2 {
            desk.run("relace shims deep/shims")?;
        }
        for tool in ["llvm-bolt", "perf2bolt", "merge-fdata"] {
            let version = stdout_of(&mut desk.command(&format!("deep/shims/{tool} --version")))?;
            assert_eq!(version, format!("relace {}\n", env!("CARGO_PKG_VERSION")));
        }
        std::os::unix::fs::symlink("app", desk.path("perf2bolt"))?;
        expect_refusal(&mut desk.command("relace shims ."), "perf2bolt exists")?;
        assert!(!desk.path("llvm-bolt").exists());
        Ok(())
    })
}
