//! Flags that dump or check the linker's graph, for `relace link` and for a rewrite. In a rewrite
//! they work through the library's [`Experiment`] hooks.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use relace::linker::{Format, LinkError, LinkGraph, Names, Stage, StageStatistics, View};
use relace::{Experiment, Link};

use super::run_files::RunFiles;
use super::side_file::SideFile;
use super::{messages, text_file};

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "The link graph")]
pub(super) struct GraphFlags {
    /// Write the link graph to this file; `-` is standard output
    #[arg(long, value_name = "FILE")]
    dump_graph: Option<PathBuf>,

    /// The stage after which the graph is dumped
    #[arg(long, value_name = "STAGE", default_value = "resolve", value_parser = stages(), requires = "dump_graph")]
    dump_after: Stage,

    /// The form of the dump; by default json for FILE.json, dot for FILE.dot, and otherwise text
    #[arg(long, value_name = "FORMAT", requires = "dump_graph")]
    dump_format: Option<DumpFormat>,

    /// Write the address of each section, block and symbol to this file
    #[arg(long, value_name = "FILE", visible_alias = "map")]
    link_map: Option<PathBuf>,

    /// Print each link stage's time and counts to standard error
    #[arg(long, visible_alias = "stats")]
    pub(super) link_stats: bool,

    /// Fail unless this file's equations over addresses and linked bytes hold
    #[arg(long, value_name = "FILE")]
    check: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum DumpFormat {
    Text,
    Json,
    #[value(alias = "graphviz")]
    Dot,
}

fn stages() -> impl TypedValueParser<Value = Stage> {
    let find = |name: String| Stage::ALL.into_iter().find(|stage| stage.name() == name);
    PossibleValuesParser::new(Stage::ALL.map(Stage::name))
        .try_map(move |name| find(name).ok_or("no such stage"))
}

impl GraphFlags {
    /// Fails at once if an output cannot be written, or would overwrite one of `files`.
    pub(super) fn check_files<'a>(&'a self, mut files: RunFiles<'a>) -> Result<()> {
        files.reads("the equations", &self.check);
        for (flag, role, path) in [
            ("--dump-graph", "the graph", &self.dump_graph),
            ("--link-map", "the link map", &self.link_map),
        ] {
            if let Some(path) = path.as_ref().filter(|path| *path != "-") {
                files.writes(flag, role, [path])?;
                if !path.exists() || path.is_file() {
                    SideFile::check(role, path)?;
                }
            }
        }
        Ok(())
    }

    /// Returns the hooks for a rewrite, if any flag needs them.
    pub(super) fn into_experiment(self) -> Option<Arc<dyn Experiment>> {
        let has_file = self.dump_graph.is_some() || self.link_map.is_some() || self.check.is_some();
        (has_file || self.link_stats).then(|| Arc::new(self) as _)
    }

    /// Writes the dump or the link map, or runs the check, if one is due at the end of `stage`.
    /// `names` is called only then.
    pub(super) fn show(
        &self,
        stage: Stage,
        graph: &LinkGraph<'_>,
        names: &dyn Fn() -> Names,
    ) -> Result<()> {
        let dump = self
            .dump_graph
            .as_ref()
            .filter(|_| stage == self.dump_after);
        // The map is written before the fixups are applied, as it helps most when one of them
        // fails.
        let map = self.link_map.as_ref().filter(|_| stage == Stage::Resolve);
        let check = self.check.as_ref().filter(|_| stage == Stage::FixUp);
        if dump.or(map).or(check).is_none() {
            return Ok(());
        }
        let names = names();
        let view = View::new(graph, &names);
        if let Some(path) = dump {
            write("the graph", path, |out| view.dump(self.format(path), out))?;
        }
        if let Some(path) = map {
            write("the link map", path, |out| view.write_map(out))?;
        }
        if let Some(path) = check {
            let script = text_file::read(path)?;
            view.check(&script).map_err(|error| {
                messages::details(&error.to_string());
                anyhow!("the check of {} failed", path.display())
            })?;
        }
        Ok(())
    }

    fn format(&self, path: &Path) -> Format {
        let by_name = || DumpFormat::from_str(path.extension()?.to_str()?, true).ok();
        match self.dump_format.or_else(by_name) {
            None | Some(DumpFormat::Text) => Format::Text,
            Some(DumpFormat::Json) => Format::Json,
            Some(DumpFormat::Dot) => Format::Graphviz,
        }
    }
}

impl Experiment for GraphFlags {
    /// A rewrite links several times. The early stages are shown for the link of the new code,
    /// where they matter most, and the late ones for the last link, which sees the whole file.
    fn after(
        &self,
        link: Link,
        stage: Stage,
        graph: &mut LinkGraph<'_>,
        names: &dyn Fn(&LinkGraph<'_>) -> Names,
    ) -> Result<(), LinkError> {
        let shown = if stage < Stage::Resolve {
            Link::Code
        } else {
            Link::Image
        };
        if link != shown {
            return Ok(());
        }
        self.show(stage, graph, &|| names(graph))
            .map_err(LinkError::other)
    }

    fn measured(&self, link: Link, statistics: StageStatistics) {
        if self.link_stats {
            messages::details(&format!(
                "{:<6} {statistics}",
                format!("{link:?}").to_lowercase()
            ));
        }
    }
}

/// Writes to `path`, or to standard output if that is `-`. `role` names the file in errors.
fn write(
    role: &'static str,
    path: &Path,
    content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let buffered = |out: &mut dyn Write| {
        let mut out = BufWriter::new(out);
        content(&mut out)?;
        out.flush()
    };
    match path == "-" {
        true => messages::printed(buffered(&mut io::stdout())),
        false => SideFile::check(role, path)?.write(|mut file| buffered(&mut file)),
    }
}
