//! Rewrites a built program in one layout and checks the result.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use relace_harness::build::{Built, EXECUTABLE};
use relace_harness::elf::{Elf, Symbol};
use relace_harness::process::{corpus_command, write_executable};
use relace_harness::program::Recipe;
use relace_harness::relace::{Function, Relace, Report};
use rustix::process::Signal;

use crate::layout::Layout;

const INT3: u8 = 0xcc;

pub struct Rewritten<'a> {
    recipe: &'a Recipe,
    built: &'a Built,
    layout: Layout,
    folder: &'a Path,
    files: Vec<File>,
}

/// The executable or its library.
struct File {
    name: &'static str,
    input: Elf,
    output: Elf,
    report: Report,
}

impl<'a> Rewritten<'a> {
    pub fn new(
        relace: &Relace,
        recipe: &'a Recipe,
        built: &'a Built,
        layout: Layout,
        folder: &'a Path,
    ) -> Result<Self> {
        fs::create_dir(folder)?;
        let rewrite = |&name: &&'static str| {
            let (from, to) = (built.folder.join(name), folder.join(name));
            let input = Elf::read(&from)?;
            let report = relace.rewrite(&from, &to, &layout.flags(recipe, &input, &to)?)?;
            Ok(File {
                name,
                input,
                output: Elf::read(&to)?,
                report,
            })
        };
        Ok(Self {
            recipe,
            built,
            layout,
            folder,
            files: built.files.iter().map(rewrite).collect::<Result<_>>()?,
        })
    }

    /// Behaviour comes first, so that a lesser complaint never hides a miscompile.
    pub fn check(&self) -> Result<()> {
        self.built.check_copy(self.folder)?;
        for file in &self.files {
            let structure = file.output.check_structure(&file.input);
            structure.context(file.name)?;
        }
        if self.layout.is_whole() {
            for (name, reason) in &self.recipe.pinned {
                self.check_pinned(name, reason).context(name.clone())?;
            }
        }
        for name in self.layout.must_move(self.recipe) {
            self.check_new_body_runs(name).context(name.clone())?;
        }
        Ok(())
    }

    fn check_pinned(&self, name: &str, reason: &str) -> Result<()> {
        let (file, symbol, function) = self.find(name)?;
        ensure!(
            function.reason.as_deref() == Some(reason),
            "should be pinned for {reason}: {function:x?}"
        );
        ensure!(
            file.input.loaded(&symbol.range)? == file.output.loaded(&symbol.range)?,
            "is pinned, but its bytes changed"
        );
        Ok(())
    }

    /// Runs a copy of the program that has a breakpoint at the start of the function's new body.
    fn check_new_body_runs(&self, name: &str) -> Result<()> {
        let (home, _, function) = self.find(name)?;
        let address = function.output_address;
        let address = address.with_context(|| format!("did not move: {function:x?}"))?;
        let mut bytes = home.output.bytes.clone();
        bytes[home.output.file_offset(address)?] = INT3;

        let folder = self.folder.join(format!("trap-{name}"));
        fs::create_dir(&folder)?;
        write_executable(&folder.join(home.name), &bytes)?;
        for file in self.files.iter().filter(|file| file.name != home.name) {
            fs::hard_link(self.folder.join(file.name), folder.join(file.name))?;
        }
        let status = corpus_command(&folder.join(EXECUTABLE)).output()?.status;
        ensure!(
            status.signal() == Some(Signal::TRAP.as_raw()),
            "its new body at {address:#x} never ran: with a trap there, the program ends with {status}"
        );
        Ok(fs::remove_dir_all(folder)?)
    }

    /// Goes by address, as the report may know the function under another name.
    fn find(&self, name: &str) -> Result<(&File, &Symbol, &Function)> {
        let mut files = self.files.iter();
        let found = files.find_map(|file| Some((file, file.input.symbol(name)?)));
        let (file, symbol) = found.context("no such symbol")?;
        Ok((file, symbol, file.report.function_at(symbol.range.start)?))
    }
}
