//! `relace link` beside llvm-jitlink and lld, and how its time grows.

use std::ffi::OsStr;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use relace_harness::cost;
use relace_harness::process::{command, command_within, stdout_of, succeed};

use crate::rewrite::Bench;

const COMPILER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/corpus/workloads/compiler.c");
const SUPPORT: &str = "libLLVMSupport.a";
/// They use the local-dynamic model of thread-local storage, which llvm-jitlink refuses.
const REFUSED_MEMBERS: [&str; 4] = [
    "CrashRecoveryContext",
    "Parallel",
    "PrettyStackTrace",
    "TimeProfiler",
];
const MILLION: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    /// Each function calls the next, all in one section.
    OneSection,
    /// The same with a section for each function.
    Chain,
    /// A chain whose last function calls the first.
    Ring,
}

/// `inputs` keeps the generated objects for the next run.
pub fn run(bench: &Bench, inputs: &Path) -> Result<()> {
    llvm_archives(bench)?;
    let inputs = inputs.join("objects");
    fs::create_dir_all(&inputs)?;
    for shape in [Shape::OneSection, Shape::Chain] {
        println!("\nLinking an object with a million functions: {shape:?}");
        let object = generate(shape, MILLION, &inputs)?;
        let ours = median(bench, "relace", &link(bench, &[&object]))?;
        if !bench.alone {
            let mut lld = command_within(600, "ld.lld");
            lld.args(["--gc-sections", "--entry=main", "-o"])
                .arg(bench.scratch.join("linked"));
            println!(
                "  {:.1} times as fast",
                median(bench, "lld", lld.arg(&object))? / ours
            );
        }
    }
    for shape in [Shape::Chain, Shape::Ring] {
        println!("\nLinking a {shape:?} of sections");
        for count in [2_000, MILLION / 16, MILLION / 4, MILLION] {
            let object = generate(shape, count, &inputs)?;
            let seconds = median(bench, &count.to_string(), &link(bench, &[&object]))?;
            println!(
                "  {:10} {:.2} microseconds a section",
                "",
                seconds * 1e6 / count as f64
            );
        }
    }
    Ok(())
}

fn link(bench: &Bench, arguments: &[impl AsRef<OsStr>]) -> Command {
    let mut relace = command(&bench.relace.path);
    relace.args(["link", "--no-run"]).args(arguments);
    relace
}

/// Prints the median run, and returns its time.
fn median(bench: &Bench, title: &str, command: &Command) -> Result<f64> {
    Ok(crate::cost::median(bench, title, || cost::of(command))?.wall_seconds)
}

fn llvm_archives(bench: &Bench) -> Result<()> {
    let configuration = |flags: &str| stdout_of(command("llvm-config").args(flags.split(' ')));
    let archives = configuration("--link-static --libfiles x86codegen irreader passes")?;
    let archives = Vec::from_iter(archives.split_whitespace().map(PathBuf::from));
    let sizes = archives.iter().map(|path| Ok(path.metadata()?.len()));
    println!(
        "\nLinking a compiler from {} MB of LLVM's archives",
        sizes.sum::<Result<u64>>()? / 1_000_000
    );
    let object = bench.scratch.join("compiler.o");
    let headers = configuration("--includedir")?;
    succeed(
        command("gcc")
            .args(["-c", "-fPIC", "-I", headers.trim(), COMPILER, "-o"])
            .arg(&object),
    )?;

    let libraries = ["-lstdc++", "-lm", "-lz", "-lzstd"].map(PathBuf::from);
    let arguments = [&[object.clone()][..], &archives, &libraries].concat();
    let assembly = stdout_of(command(&bench.relace.path).arg("link").args(&arguments))?;
    ensure!(
        assembly.contains("$42, %eax"),
        "the linked compiler printed {assembly}"
    );
    let ours = median(bench, "relace", &link(bench, &arguments))?;
    if !bench.alone {
        let peer = jitlink(bench, &object, archives)?;
        println!(
            "  {:.1} times as fast",
            median(bench, "jitlink", &peer)? / ours
        );
    }
    Ok(())
}

/// The peer gets less to do: it is spared the members that it refuses, and whatever is then
/// undefined may stay so.
fn jitlink(bench: &Bench, object: &Path, mut archives: Vec<PathBuf>) -> Result<Command> {
    for archive in archives.iter_mut().filter(|path| path.ends_with(SUPPORT)) {
        let copy = bench.scratch.join(SUPPORT);
        fs::copy(&archive, &copy)?;
        let members = REFUSED_MEMBERS.map(|name| format!("{name}.cpp.o"));
        succeed(command("ar").arg("d").arg(&copy).args(members))?;
        *archive = copy;
    }
    let handle = bench.scratch.join("handle.c");
    fs::write(&handle, "void *__dso_handle;")?;
    succeed(
        command("gcc")
            .args(["-c", "-fPIC"])
            .arg(&handle)
            .current_dir(&bench.scratch),
    )?;
    let mut peer = command_within(600, "llvm-jitlink");
    peer.args(["-noexec", "-phony-externals", "-slab-allocate=1Gb"]);
    peer.arg(object)
        .arg(handle.with_extension("o"))
        .args(archives);
    Ok(peer)
}

fn generate(shape: Shape, count: usize, folder: &Path) -> Result<PathBuf> {
    let object = folder.join(format!("{shape:?}-{count}.o"));
    if object.exists() {
        return Ok(object);
    }
    let name = |index| match index % count {
        0 => "main".to_owned(),
        index => format!("function_{index}"),
    };
    let mut text = String::new();
    for index in 0..count {
        let (this, next) = (name(index), name(index + 1));
        if shape != Shape::OneSection {
            writeln!(text, ".section .text.{this}, \"ax\"")?;
        }
        writeln!(
            text,
            ".globl {this}; .type {this}, @function; {this}: .cfi_startproc"
        )?;
        if index + 1 < count || shape == Shape::Ring {
            writeln!(text, "call {next}")?;
        }
        writeln!(text, "ret; .cfi_endproc; .size {this}, . - {this}")?;
    }
    let (source, draft) = (object.with_extension("s"), object.with_extension("draft"));
    fs::write(&source, text)?;
    succeed(
        command_within(600, "llvm-mc")
            .arg("-filetype=obj")
            .arg(&source)
            .arg("-o")
            .arg(&draft),
    )?;
    fs::remove_file(source)?;
    fs::rename(draft, &object)?;
    Ok(object)
}
