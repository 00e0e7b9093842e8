//! Damaged files, and runs that cannot finish: no panic, no partial output, and no harm to old files.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use relace_harness::build::Variant;
use relace_harness::elf::Elf;
use relace_harness::process::{command, succeed};
use relace_harness::relace::{FULL_JOB, WORST_LAYOUT};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::case::{Case, PLAIN, expect_refusal, listing, with_program};

const DAMAGED_FILES: u64 = 150;

/// The rewrite of `input`, started by `wrapper`.
fn wrapped(case: &Case, wrapper: &[&str], input: &Path) -> Command {
    let mut command = command(wrapper[0]);
    command.args(&wrapper[1..]).arg(&case.relace.path);
    command.arg(input).arg("-o").arg(&case.output);
    command
}

/// The headers, and each section but those for debuggers.
fn regions(file: &Elf) -> Vec<Range<usize>> {
    let sections = file
        .sections
        .iter()
        .filter(|it| !it.name.contains(".debug"));
    let sections: Vec<_> = sections.map(|it| it.file_range.clone()).collect();
    let section_headers = file.bytes.len() - 64 * sections.len()..file.bytes.len();
    let headers = [16..64, 64..64 + 56 * 10, section_headers];
    let regions = headers.into_iter().cycle().take(12).chain(sections);
    regions.filter(|region| region.len() >= 8).collect()
}

fn damage(file: &Elf, seed: u64) -> Vec<u8> {
    let (mut random, regions) = (Rng::with_seed(seed), regions(file));
    let mut bytes = file.bytes.clone();
    for _ in 0..random.usize(1..4) {
        let region = &regions[random.usize(..regions.len())];
        let width = 1 << random.usize(..4);
        let start = region.start + random.usize(..region.len() / width) * width;
        let top = 1 << (8 * width - 1);
        let values = [
            0,
            1,
            top,
            top - 1,
            top >> 2,
            u64::MAX,
            random.u64(..),
            random.u64(..0x8000),
        ];
        let value = values[random.usize(..values.len())];
        bytes[start..start + width].copy_from_slice(&value.to_le_bytes()[..width]);
    }
    bytes
}

fn survives_damage(build: &str, variant: Variant) -> Result<()> {
    with_program(build, &[Variant::TOOL, "prlimit"], |case| {
        let [intact, damaged] = ["intact", "damaged"].map(|it| case.input.with_extension(it));
        variant.derive(&case.input, &intact)?;
        let file = Elf::read(&intact)?;
        let (mut refusals, mut faults) = (0, Vec::new());
        for seed in 0..DAMAGED_FILES {
            let bytes = damage(&file, seed);
            fs::write(&damaged, &bytes)?;
            let flags = if seed % 3 == 0 {
                &["-instrument"]
            } else {
                WORST_LAYOUT
            };
            let mut capped = wrapped(case, &["prlimit", "--as=2000000000"], &damaged);
            let output = capped.args(flags).arg("-thread-count=2").output()?;
            let message = String::from_utf8_lossy(&output.stderr);
            match (output.status.code(), listing(&case.folder)?.len()) {
                (Some(0), 1) => fs::remove_file(&case.output)?,
                (Some(1..=99), 0) if message.lines().count() == 1 => refusals += 1,
                _ => {
                    let name = format!("damaged-{}-{seed}", build.replace("::", "."));
                    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
                    fs::write(&kept, bytes)?;
                    faults.push(format!(
                        "{} {flags:?}: {}\n{message:.400}",
                        kept.display(),
                        output.status
                    ));
                }
            }
        }
        ensure!(faults.is_empty(), "{}", faults.join("\n"));
        ensure!(
            (1..DAMAGED_FILES).contains(&refusals),
            "{refusals} were refused"
        );
        Ok(())
    })
}

#[test]
fn damaged_files_with_relocations() -> Result<()> {
    survives_damage("cold_parts::gcc", Variant::Relocations)?;
    survives_damage("relr::lld", Variant::Relocations)
}

#[test]
fn damaged_stripped_files() -> Result<()> {
    survives_damage("known_counts::clang", Variant::Stripped)?;
    survives_damage("switches::gcc-fixed-Os", Variant::Stripped)
}

/// Runs `test` while a file has the output's name, and checks that nothing has changed after it.
fn harms_nothing(test: impl FnOnce(&Case) -> Result<()>) -> Result<()> {
    with_program(PLAIN, &["prlimit"], |case| {
        fs::write(&case.output, "precious")?;
        test(case)?;
        assert!(fs::read(&case.output)? == b"precious");
        assert_eq!(listing(&case.folder)?, ["program"]);
        Ok(())
    })
}

#[test]
fn no_room_for_the_output() -> Result<()> {
    harms_nothing(|case| {
        let path = case.output.display().to_string();
        for size in [0, fs::metadata(&case.input)?.len() / 2] {
            let limit = format!("--fsize={size}");
            // With the signal ignored, writing fails as it does on a full disk.
            let quietly = ["env", "--ignore-signal=XFSZ", "prlimit", &limit];
            expect_refusal(wrapped(case, &quietly, &case.input).args(FULL_JOB), &path)?;
            let killed = wrapped(case, &quietly[2..], &case.input)
                .args(FULL_JOB)
                .output()?;
            assert!(!killed.status.success());
        }
        Ok(())
    })
}

/// Does `act` in the middle of a rewrite, which is waiting for its profile to come through a pipe.
fn mid_run(case: &Case, act: impl FnOnce(&mut Child) -> Result<()>) -> Result<Output> {
    let (profile, pipe) = (case.profile()?, case.input.with_extension("pipe"));
    succeed(command("mkfifo").arg(&pipe))?;
    let mut rewrite = Command::new(&case.relace.path);
    rewrite
        .arg(&case.input)
        .arg("-o")
        .arg(&case.output)
        .arg("-data")
        .arg(&pipe);
    let mut child = rewrite
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut writer = loop {
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        match rustix::fs::open(&pipe, flags, Mode::empty()) {
            Err(Errno::NXIO) => ensure!(child.try_wait()?.is_none(), "it never read the profile"),
            opened => break File::from(opened?),
        }
        sleep(Duration::from_millis(5));
    };
    writer.write_all(profile.as_bytes())?;
    act(&mut child)?;
    drop(writer);
    Ok(child.wait_with_output()?)
}

fn check_blames_input(case: &Case, output: &Output) -> Result<()> {
    let message = String::from_utf8_lossy(&output.stderr);
    let input = case.input.to_str().context("not Unicode")?;
    ensure!(
        matches!(output.status.code(), Some(1..=99)) && message.contains(input),
        "{}: {message}",
        output.status
    );
    Ok(())
}

#[test]
fn a_kill() -> Result<()> {
    harms_nothing(|case| {
        assert_eq!(
            mid_run(case, |child| Ok(child.kill()?))?.status.code(),
            None
        );
        Ok(())
    })
}

/// Reading a mapped page that is gone may end the run by a signal.
#[test]
fn an_input_that_is_truncated_mid_run() -> Result<()> {
    harms_nothing(|case| {
        let output = mid_run(case, |_| {
            Ok(File::options()
                .write(true)
                .open(&case.input)?
                .set_len(100)?)
        })?;
        assert!(
            matches!(output.status.code(), None | Some(1..=99)),
            "{output:?}"
        );
        Ok(())
    })
}

#[test]
fn an_input_that_is_changed_mid_run() -> Result<()> {
    harms_nothing(|case| {
        let mut file = Elf::read(&case.input)?;
        let comment = file
            .section(".comment")
            .context("no comment")?
            .file_range
            .start;
        file.bytes[comment] ^= 1;
        let overwrite = || {
            File::options()
                .write(true)
                .open(&case.input)?
                .write_all(&file.bytes)
        };
        check_blames_input(case, &mid_run(case, |_| Ok(overwrite()?))?)
    })
}
