//! Which file a process takes. Failing to get one never changes what the program does.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{FileTypeExt, symlink};
use std::path::Path;
use std::process::{Child, Stdio};

use anyhow::{Context, Result};
use relace_harness::build::EXECUTABLE;
use relace_harness::process::{SUCCESS, command, succeed};
use relace_harness::relace::PROFILE_VARIABLE;

use super::{CONSERVATIVE, Instrumented};
use crate::support::{PLAIN, listing, with_program};

const POOL: &str = "-instrumentation-file-append-pid";
const FIRST_IN_POOL: &str = "program.0.fdata";

/// The program prints its `errno`, descriptors and children, and checks its signal state.
fn with_observer(flags: &[&str], test: impl FnOnce(&Instrumented) -> Result<()>) -> Result<()> {
    with_program("processes::bfd", &[], |case| {
        test(&Instrumented::new(case, flags)?)
    })
}

fn runs_in(program: &Instrumented, path: &Path) -> Result<u64> {
    program.counts_at(EXECUTABLE, path)?.entries("main")
}

/// Starts the program, and returns once it is waiting in `main`.
fn start(program: &Instrumented) -> Result<Child> {
    let mut command = program.command();
    let mut child = command
        .arg("wait")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let stdout = child.stdout.as_mut().context("no pipe")?;
    BufReader::new(stdout).read_line(&mut String::new())?;
    Ok(child)
}

fn finish(mut child: Child) -> Result<()> {
    drop(child.stdin.take());
    child
        .stdout
        .take()
        .context("no pipe")?
        .read_to_end(&mut Vec::new())?;
    assert_eq!(child.wait()?.code(), Some(SUCCESS));
    Ok(())
}

#[test]
fn runs_add_up() -> Result<()> {
    with_program("switches::clang-pie", &[], |case| {
        let program = Instrumented::new(case, &[])?;
        program.run()?;
        let mut expected = program.counts(EXECUTABLE)?.edges;
        assert!(expected.len() > 50);
        expected.values_mut().for_each(|count| *count *= 3);
        program.run()?;
        program.run()?;
        assert_eq!(program.counts(EXECUTABLE)?.edges, expected);
        assert_eq!(listing(&program.profiles)?, [EXECUTABLE]);
        Ok(())
    })
}

#[test]
fn processes_that_run_at_once_lose_no_count() -> Result<()> {
    with_observer(&[CONSERVATIVE], |program| {
        let spawn = |_| program.command().stdout(Stdio::piped()).spawn();
        for child in (0..6).map(spawn).collect::<Vec<_>>() {
            finish(child?)?;
        }
        let counts = program.counts_at(EXECUTABLE, &program.profiles)?;
        assert_eq!(counts.entries("third")?, 6 * 40_000);
        Ok(())
    })
}

#[test]
fn the_variable_names_the_file() -> Result<()> {
    for (flags, name) in [(&[][..], "other name"), (&[POOL], "other name.0.fdata")] {
        with_observer(flags, |program| {
            let mut command = program.command();
            command
                .current_dir(&program.profiles)
                .env(PROFILE_VARIABLE, "other name");
            // Variables with almost that name mean nothing.
            command
                .env("RELACE_PROFIL", "short")
                .env("RELACE_PROFILES", "long");
            program.check(&mut command)?;
            assert_eq!(listing(&program.profiles)?, [name]);
            assert_eq!(runs_in(program, &program.profiles)?, 1);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_pool_has_as_many_files_as_ran_at_once() -> Result<()> {
    with_observer(&[POOL], |program| {
        program.run()?;
        program.run()?;
        assert_eq!(listing(&program.profiles)?, [FIRST_IN_POOL]);

        let [first, second, third] = [start(program)?, start(program)?, start(program)?];
        finish(second)?;
        program.run()?;
        finish(first)?;
        finish(third)?;
        let files = listing(&program.profiles)?;
        assert_eq!(files, [FIRST_IN_POOL, "program.1.fdata", "program.2.fdata"]);
        // The daemon of a run may hold its file for a moment after that run has ended.
        assert_eq!(runs_in(program, &program.profiles)?, 6);
        Ok(())
    })
}

/// Runs the program while something else has its file's name. The counts must go to the next name.
fn steps_aside(program: &Instrumented) -> Result<()> {
    program.run()?;
    let files = listing(&program.profiles)?;
    assert!(
        files.len() == 2 && files[1].ends_with(".fdata"),
        "{files:?}"
    );
    assert_eq!(runs_in(program, &program.profiles.join(&files[1]))?, 1);
    Ok(())
}

#[test]
fn another_binarys_counts_are_left_alone() -> Result<()> {
    for (flags, name) in [(&[][..], EXECUTABLE), (&[POOL], FIRST_IN_POOL)] {
        with_observer(flags, |program| {
            let taken = program.profiles.join(name);
            with_program(PLAIN, &[], |case| {
                let other = Instrumented::new(case, &[])?;
                other.check(other.command().env(PROFILE_VARIABLE, &taken))
            })?;
            let before = fs::read(&taken)?;
            steps_aside(program)?;
            assert!(fs::read(&taken)? == before);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_foreign_file_is_left_alone() -> Result<()> {
    // The last starts as a counter file does before its magic is written.
    let sparse = [&[0; 8192][..], b"precious"].concat();
    for contents in [&b"x"[..], b"1 main 0 1 main 4 0 1\n", &sparse] {
        with_observer(&[], |program| {
            let taken = program.profiles.join(EXECUTABLE);
            fs::write(&taken, contents)?;
            steps_aside(program)?;
            assert!(fs::read(&taken)? == contents);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_counter_file_that_was_cut_short_does_no_harm() -> Result<()> {
    with_observer(&[], |program| {
        program.run()?;
        let path = program.profiles.join(EXECUTABLE);
        let whole = fs::read(&path)?;
        for length in [0, 7, 64, whole.len() / 2, whole.len() - 1] {
            fs::write(&path, &whole[..length])?;
            program.run().with_context(|| format!("{length} bytes"))?;
        }
        Ok(())
    })
}

#[test]
fn a_symlink_is_not_followed() -> Result<()> {
    with_observer(&[], |program| {
        let target = program.case.folder.join("target");
        symlink(&target, program.profiles.join(EXECUTABLE))?;
        program.run()?;
        assert!(!target.exists());
        fs::write(&target, "")?;
        program.run()?;
        assert!(fs::read(&target)?.is_empty());
        Ok(())
    })
}

#[test]
fn a_path_that_cannot_be_written_changes_nothing() -> Result<()> {
    for flags in [&[][..], &[POOL]] {
        with_observer(flags, |program| {
            let folder = &program.profiles;
            succeed(command("mkfifo").arg(folder.join("fifo")))?;
            fs::create_dir(folder.join("folder"))?;
            let too_long = ["n".repeat(300), "a/".repeat(2040), "a/".repeat(10_000)];
            let paths = ["missing/counts", "fifo/counts", "fifo", "folder"];
            for path in paths.into_iter().chain(too_long.iter().map(String::as_str)) {
                let mut command = program.command();
                command.current_dir(folder).env(PROFILE_VARIABLE, path);
                program
                    .check(&mut command)
                    .with_context(|| format!("{path:.20}"))?;
            }
            assert!(fs::metadata(folder.join("fifo"))?.file_type().is_fifo());
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_limit_on_file_size_or_descriptors_changes_nothing() -> Result<()> {
    with_observer(&[], |program| {
        for limit in ["--fsize=0", "--fsize=4096"] {
            program.check(command("prlimit").arg(limit).arg(&program.case.output))?;
        }
        // Whatever those runs left behind is no obstacle.
        program.run()?;
        assert_eq!(runs_in(program, &program.profiles)?, 1);
        Ok(())
    })?;
    with_program("backtrace::gcc-static-Os", &[], |case| {
        let program = Instrumented::new(case, &[])?;
        program.check(command("prlimit").arg("--nofile=3").arg(&case.output))
    })
}
