//! How the output file comes to be: nothing is lost, and nothing is left behind.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};

use anyhow::Result;
use relace_harness::process::{command, succeed};
use relace_harness::relace::FULL_JOB;

use crate::support::{PLAIN, expect_refusal, listing, with_program};

#[test]
fn an_existing_output_survives_a_failure() -> Result<()> {
    with_program(PLAIN, &[], |case| {
        fs::write(&case.output, "precious")?;
        let data = case.data_flag("1 nowhere 5 1 nothing 0 0 100\n")?;
        expect_refusal(case.command().arg(data), "profile")?;
        fs::write(&case.input, "not a program")?;
        expect_refusal(&mut case.command(), "ELF")?;
        assert_eq!(fs::read(&case.output)?, b"precious");
        assert_eq!(listing(&case.folder)?, ["program"]);
        Ok(())
    })
}

#[test]
fn the_output_may_be_the_input() -> Result<()> {
    with_program(PLAIN, &[], |case| {
        case.rewrite(FULL_JOB)?;
        let original = fs::read(&case.input)?;
        let other_name = case.folder.join("hard-link");
        fs::hard_link(&case.input, &other_name)?;
        succeed(case.relace.command(&case.input, &case.input).args(FULL_JOB))?;
        assert!(fs::read(&case.input)? == fs::read(&case.output)?);
        assert!(fs::read(other_name)? == original);
        assert_eq!(listing(&case.built.folder)?, ["program"]);
        Ok(())
    })
}

#[test]
fn a_symlink_is_followed_and_kept() -> Result<()> {
    with_program(PLAIN, &[], |case| {
        let target = case.folder.join("target");
        fs::write(&target, "old")?;
        symlink("target", &case.output)?;
        case.rewrite(FULL_JOB)?;
        assert!(case.output.is_symlink());
        assert!(fs::read(target)?.starts_with(b"\x7fELF"));
        Ok(())
    })
}

#[test]
fn a_special_file_is_not_replaced() -> Result<()> {
    with_program(PLAIN, &[], |case| {
        succeed(command("mkfifo").arg(&case.output))?;
        let path = case.output.display().to_string();
        expect_refusal(case.command().args(FULL_JOB), &path)?;
        assert!(fs::metadata(&case.output)?.file_type().is_fifo());
        Ok(())
    })
}

#[test]
fn the_mode_is_the_inputs() -> Result<()> {
    with_program(PLAIN, &[], |case| {
        for mode in [0o750, 0o644, 0o555] {
            fs::set_permissions(&case.input, Permissions::from_mode(mode))?;
            succeed(case.command().args(FULL_JOB))?;
            let kept = fs::metadata(&case.output)?.permissions().mode() & 0o7777;
            assert_eq!(kept, mode);
        }
        Ok(())
    })
}
