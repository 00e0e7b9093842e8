//! How the output file comes to be: nothing is lost, and nothing is left behind.

use std::fs::{self, Permissions};
use std::io::{Write, stderr};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};

use anyhow::Result;
use relace_harness::process::{command, stdout_of, succeed};
use relace_harness::relace::FULL_JOB;

use crate::support::{Desk, PLAIN, at_desk, expect_refusal, listing, messages, with_program};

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

/// The owner, mode, access control list and attributes of a file.
pub fn rights(desk: &Desk, name: &str) -> Result<String> {
    let script = "stat -c '%u:%g %a' \"$1\"; getfattr -hd -m - -e hex \"$1\" | grep = | sort";
    stdout_of(desk.command("sh -c").args([script, "sh", name]))
}

/// Whether a test that needs other users can run; if not, says so.
pub fn is_root() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        let test = std::thread::current().name().map(str::to_owned);
        let test = test.unwrap_or_default();
        writeln!(stderr(), "skipping a part of {test}: it needs root").ok();
    }
    is_root
}

#[test]
fn outputs_keep_the_rights_of_their_originals() -> Result<()> {
    at_desk(&["setfacl", "setfattr", "objcopy"], |desk| {
        desk.build("-g -o app")?;
        desk.shell(
            "objcopy --only-keep-debug app symbols; strip app; cp app plain; echo old >report
             mkdir open; setfacl -d -m u:4242:rwx open",
        )?;
        if is_root() {
            desk.shell("chown 4001:4002 app symbols report; setfattr -n trusted.a -v b app")?;
        }
        desk.shell(
            "chmod 4710 app; chmod 750 plain; chmod 600 symbols report
             setfacl -m u:4003:rwx,g:4004:- app; setfacl -m u:4005:r report
             setfattr -n user.origin -v build app symbols report",
        )?;
        let [app, plain, symbols, report] =
            ["app", "plain", "symbols", "report"].map(|name| rights(desk, name).unwrap());
        desk.run("relace app -o open/app --debug-file symbols --report report")?;
        desk.run("relace plain -o open/plain")?;
        desk.run("relace app -o app")?;
        assert_eq!(rights(desk, "open/app")?, app);
        assert_eq!(rights(desk, "app")?, app);
        assert_eq!(rights(desk, "open/plain")?, plain);
        assert_eq!(rights(desk, "open/app.debug")?, symbols);
        assert_eq!(rights(desk, "report")?, report);

        for (umask, expected) in [("077", "750\n600\n600\n"), ("002", "750\n640\n664\n")] {
            let script = format!(
                "rm -f map json; umask {umask}
                 \"$0\" plain -o new --address-map map --report json >&2; stat -c %a new map json"
            );
            let mut shell = desk.command("sh -ec");
            assert_eq!(
                stdout_of(shell.arg(script).arg(&desk.relace.path))?,
                expected
            );
        }
        Ok(())
    })
}

#[test]
fn a_group_that_cannot_be_kept_hands_its_rights_to_no_other() -> Result<()> {
    at_desk(&["setpriv"], |desk| {
        if is_root() {
            desk.shell("chown 4001:4002 app; chmod 6754 app")?;
            let mut run = desk.command("setpriv --bounding-set=-chown");
            let said = messages(run.arg(&desk.relace.path).args(["app", "-o", "out"]))?;
            assert_eq!(rights(desk, "out")?, "0:0 744\n");
            assert!(said.contains("the group cannot be kept"), "{said}");
        }
        Ok(())
    })
}

#[test]
fn the_null_device_makes_a_trial_run_and_a_long_name_is_no_obstacle() -> Result<()> {
    at_desk(&["objcopy", "gdb"], |desk| {
        desk.build("-g -o app")?;
        desk.shell("objcopy --only-keep-debug app symbols; strip app; ln -s /dev/null null")?;
        let before = listing(&desk.folder)?;
        let flags = "--debug-file symbols --verify --address-map null --report null";
        desk.run(&format!("relace app -o null {flags}"))?;
        assert_eq!(listing(&desk.folder)?, before);
        assert!(listing(&desk.path("tmp"))?.is_empty());
        assert!(desk.path("null").metadata()?.file_type().is_char_device());

        let name = "é".repeat(125);
        desk.run(&format!("relace app -o tmp/{name} --debug-file symbols"))?;
        assert_eq!(desk.run(&format!("tmp/{name}"))?, desk.run("./app")?);
        let lines = desk.run(&format!("gdb -batch -ex 'info line main' tmp/{name}"))?;
        assert!(lines.contains("lopsided.c"), "{lines}");
        assert_eq!(listing(&desk.path("tmp"))?.len(), 2);
        Ok(())
    })
}
