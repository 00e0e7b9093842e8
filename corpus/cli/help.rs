//! Help, the manual page, completions and colours.

use anyhow::Result;
use relace_harness::process::{stdout_of, succeed};

use crate::support::at_empty_desk;

#[test]
fn the_manual_page_holds_every_command_and_sets_without_warnings() -> Result<()> {
    at_empty_desk(&["groff"], |desk| {
        desk.write("relace.1", desk.run("relace man")?)?;
        let set = succeed(&mut desk.command("groff -man -ww -Tascii -P-cbou relace.1"))?;
        assert_eq!(String::from_utf8(set.stderr)?, "");
        let page = String::from_utf8(set.stdout)?;
        for word in [
            "--reorder-blocks",
            "RELACE BATCH",
            "--profiles",
            "--keep-profile",
            "EXAMPLES",
        ] {
            assert!(page.contains(word), "{word}");
        }
        Ok(())
    })
}

#[test]
fn bash_completes_commands_and_flags() -> Result<()> {
    at_empty_desk(&["bash"], |desk| {
        desk.write("complete", desk.run("relace completions bash")?)?;
        let script = r#". ./complete; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
                        _relace relace "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
        for (line, expected) in [
            ("relace bat", "batch\n"),
            ("relace batch --manif", "--manifest\n"),
        ] {
            let mut bash = desk.command("bash -c");
            assert_eq!(
                stdout_of(bash.args([script, "bash"]).args(line.split(' ')))?,
                expected
            );
        }
        for shell in ["zsh", "fish"] {
            assert!(
                desk.run(&format!("relace completions {shell}"))?
                    .contains("manifest")
            );
        }
        Ok(())
    })
}

#[test]
fn no_color_turns_off_the_colours_of_a_terminal() -> Result<()> {
    at_empty_desk(&["script"], |desk| {
        for (no_color, expected) in [("", true), ("1", false)] {
            let mut terminal = desk.command("script -qc '\"$R\" --help; \"$R\" --wrong' /dev/null");
            terminal.env("R", &desk.relace.path).env("TERM", "xterm");
            let shown = stdout_of(terminal.env_remove("CLICOLOR").env("NO_COLOR", no_color))?;
            assert_eq!(shown.contains('\x1b'), expected, "{shown}");
        }
        Ok(())
    })
}
