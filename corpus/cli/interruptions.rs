//! Runs that cannot finish leave no partial output, and do no harm to old files.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Command, Output, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use relace_harness::elf::Elf;
use relace_harness::process::{command, succeed};
use relace_harness::relace::FULL_JOB;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::support::{Case, PLAIN, expect_refusal, listing, with_program};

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
            expect_refusal(
                case.command_under(&quietly, &case.input).args(FULL_JOB),
                &path,
            )?;
            let killed = case
                .command_under(&quietly[2..], &case.input)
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
