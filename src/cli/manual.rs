//! `relace man` and `relace completions`, both generated from clap's description of the flags.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Args, Command};
use clap_complete::Shell;
use clap_mangen::Man;

use super::messages;

#[derive(Args, Debug)]
pub(super) struct CompletionsFlags {
    /// The shell to complete for
    shell: Shell,
}

pub(super) fn completions(flags: &CompletionsFlags, mut grammar: Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(flags.shell, &mut grammar, "relace", &mut script);
    messages::printed(io::stdout().write_all(&script))
}

pub(super) fn man(grammar: Command) -> Result<()> {
    messages::printed(write_page(grammar, &mut io::stdout().lock()))
}

/// One page holds every command, so that one file installs it.
fn write_page(mut grammar: Command, page: &mut dyn Write) -> io::Result<()> {
    grammar.build();
    let whole = Man::new(grammar.clone());
    whole.render_title(page)?;
    whole.render_name_section(page)?;
    write_help(
        page,
        "SYNOPSIS",
        &mut grammar.clone().help_template("{usage-heading} {usage}"),
    )?;
    whole.render_options_section(page)?;
    write_help(
        page,
        "EXAMPLES",
        &mut grammar.clone().help_template("{after-help}"),
    )?;
    for command in grammar.get_subcommands() {
        // The flags of a rewrite stand under headings of their own, and are listed above.
        let mut own = command.clone().mut_args(|flag| {
            let is_listed = (grammar.get_arguments()).any(|it| it.get_id() == flag.get_id());
            match is_listed && flag.get_help_heading().is_some() {
                true => flag.hide(true),
                false => flag,
            }
        });
        let title = format!("RELACE {}", command.get_name().to_uppercase());
        own = own.next_line_help(true);
        write_help(page, &title, &mut own)?;
    }
    Ok(())
}

/// Writes the help of `command` as a section of preformatted text.
fn write_help(page: &mut dyn Write, title: &str, command: &mut Command) -> io::Result<()> {
    let mut section = clap_mangen::roff::Roff::new();
    section.control("SH", [title]).control("nf", []);
    for line in command.render_help().to_string().trim().lines() {
        section.text([clap_mangen::roff::roman(line)]);
    }
    section.control("fi", []).to_writer(page)
}
