//! The format of a file test. It is a file of GNU assembly, in which comments that start with `#@`
//! are directives:
//!
//! ```text
//! #@ link: relocations pie
//! #@ flags: -reorder-blocks=ext-tsp
//! #@ profile: <.Ltest> <.Lrare> 0 10
//! #@ after: transform
//! #@ functions: main
//! ... the assembly ...
//! #@ expect:
//! # unit main
//! ```
//!
//! - `link` has one of `relocations` (as `--emit-relocs` keeps them), `symbols` (those alone) and
//!   `stripped`, and then one of `pie`, `fixed` and `shared`.
//! - `flags` are those of a rewrite, split as a shell would.
//! - `profile` is a line of fdata. `<LABEL>` stands for the three fields that name a place, so a
//!   branch record is `<FROM> <TO> MISPREDICTED COUNT`.
//! - `after` is the stage to print after: `analysis`, `plan` or `transform`.
//! - `functions` are the ones to print.
//! - `expect` is followed by nothing but the expected text, as comments.
//!
//! `flags` and `profile` may be left out or repeated. A new test may also leave out `expect`.

use anyhow::{Context, Result, bail, ensure};

const EXPECT: &str = "#@ expect:";

/// A parsed file test. The lines of its strings end in LF, whatever the file has.
#[derive(Default)]
pub struct TestFile {
    /// Everything before the expectation, directives included.
    pub source: String,
    pub linker_flags: Vec<&'static str>,
    pub is_stripped: bool,
    pub flags: Vec<String>,
    /// Its labels are not yet resolved.
    pub profile: String,
    pub stage: String,
    pub functions: Vec<String>,
    /// Without the comment signs.
    pub expected: String,
    uses_crlf: bool,
}

impl TestFile {
    pub fn parse(text: &str) -> Result<Self> {
        let mut file = Self {
            uses_crlf: text.contains("\r\n"),
            ..Self::default()
        };
        let mut lines = (1..).zip(text.lines().map(str::trim_end));
        for (number, line) in lines.by_ref().take_while(|&(_, line)| line != EXPECT) {
            file.source.extend([line, "\n"]);
            if let Some(directive) = line.trim_start().strip_prefix("#@") {
                (file.apply(directive)).with_context(|| format!("line {number}"))?;
            }
        }
        for (number, line) in lines.filter(|(_, line)| !line.is_empty()) {
            let line = line.strip_prefix("# ").or((line == "#").then_some(""));
            let line = line.with_context(|| format!("line {number}: expected a comment"))?;
            file.expected.extend([line, "\n"]);
        }
        ensure!(!file.linker_flags.is_empty(), "`#@ link:` is missing");
        ensure!(!file.stage.is_empty(), "`#@ after:` is missing");
        ensure!(!file.functions.is_empty(), "`#@ functions:` is missing");
        Ok(file)
    }

    fn apply(&mut self, directive: &str) -> Result<()> {
        let (name, value) = directive.split_once(':').context("a colon is missing")?;
        let words = shlex::split(value).context("a quotation is not closed");
        match name.trim() {
            "link" => self.choose_link(&words?)?,
            "flags" => self.flags.extend(words?),
            "profile" => self.profile.extend([value.trim(), "\n"]),
            "after" => self.stage = value.trim().into(),
            "functions" => self.functions.extend(words?),
            other => bail!("there is no directive `{other}`"),
        }
        Ok(())
    }

    fn choose_link(&mut self, words: &[String]) -> Result<()> {
        let [kept, kind] = words else {
            bail!("`link` takes two words, such as `relocations pie`");
        };
        self.is_stripped = kept == "stripped";
        self.linker_flags = match kind.as_str() {
            "pie" => vec!["-pie"],
            "fixed" => vec!["-no-pie"],
            "shared" => vec!["-shared"],
            other => bail!("`{other}` is not pie, fixed or shared"),
        };
        match kept.as_str() {
            "relocations" => self.linker_flags.push("--emit-relocs"),
            "symbols" | "stripped" => {}
            other => bail!("`{other}` is not relocations, symbols or stripped"),
        }
        Ok(())
    }

    /// The whole file with `expected` as its expectation, and with the line ends that it had.
    pub fn expecting(&self, expected: &str) -> String {
        let mut text = format!("{}\n\n{EXPECT}\n", self.source.trim_end());
        for line in expected.lines() {
            text.extend([format!("# {line}").trim_end(), "\n"]);
        }
        match self.uses_crlf {
            true => text.replace('\n', "\r\n"),
            false => text,
        }
    }
}
