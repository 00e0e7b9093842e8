//! Compiles a corpus program.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::elf::Elf;
use crate::process::{command, run_program, succeed};
use crate::program::Recipe;

/// The file name of every corpus executable.
pub const EXECUTABLE: &str = "program";
/// The file name of every corpus library.
pub const LIBRARY: &str = "libcorpus.so";

/// How much a file says about its own code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// It has symbols and kept relocations.
    Relocations,
    /// It has symbols.
    Symbols,
    /// It has neither.
    Stripped,
}

impl Variant {
    /// Every variant.
    pub const ALL: [Self; 3] = [Self::Relocations, Self::Symbols, Self::Stripped];

    /// The tool that [`Variant::derive`] runs.
    pub const TOOL: &str = "objcopy";

    /// Copies `linked`, which has kept relocations, to `copy` as this variant. No address changes.
    pub fn derive(self, linked: &Path, copy: &Path) -> Result<()> {
        let flag = match self {
            Self::Relocations => return Ok(fs::hard_link(linked, copy)?),
            Self::Symbols => "--remove-relocations=*",
            Self::Stripped => "--strip-all",
        };
        succeed(command(Self::TOOL).arg(flag).arg(linked).arg(copy))?;
        let copy = Elf::read(copy)?;
        ensure!(
            !copy.sections.iter().any(|it| it.is_kept_relocations)
                && copy.symbols.is_empty() == (self == Self::Stripped),
            "{} did not make the {self:?} variant",
            Self::TOOL
        );
        Ok(())
    }
}

/// A program that was built and has passed as it is.
#[derive(Clone, Debug)]
pub struct Built {
    /// Where its files are.
    pub folder: PathBuf,
    /// The names of its ELF files.
    pub files: Vec<&'static str>,
    /// What it prints.
    pub stdout: String,
}

impl Built {
    /// Builds `recipe` in `folder` with its relocations kept, and runs it.
    pub fn new(recipe: &Recipe, folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder)?;
        let mut files = vec![EXECUTABLE];
        let mut executable_flags = Vec::new();
        if let Some(extra) = &recipe.library {
            let mut flags = vec!["-shared", "-fPIC", "-DLIBRARY"];
            flags.extend(extra.iter().map(String::as_str));
            link(recipe, folder, LIBRARY, &flags)?;
            files.push(LIBRARY);
            executable_flags = vec!["-L.", "-lcorpus"];
        }
        link(recipe, folder, EXECUTABLE, &executable_flags)?;

        let linked = files.iter().map(|file| Elf::read(&folder.join(file)));
        let linked = linked.collect::<Result<Vec<_>>>()?;
        for name in &recipe.has {
            let has = |elf: &Elf| elf.symbol(name).is_some() || elf.section(name).is_some();
            ensure!(linked.iter().any(has), "the toolchain made no {name}");
        }
        let stdout = run_program(&folder.join(EXECUTABLE)).context("before rewriting")?;
        Ok(Self {
            folder: folder.to_owned(),
            files,
            stdout,
        })
    }

    /// Checks that the copy of the program in `folder` passes and prints the same.
    pub fn check_copy(&self, folder: &Path) -> Result<()> {
        let stdout = run_program(&folder.join(EXECUTABLE))?;
        ensure!(
            stdout == self.stdout,
            "the original prints\n{}\nbut the copy prints\n{stdout}",
            self.stdout
        );
        Ok(())
    }
}

fn link(recipe: &Recipe, folder: &Path, file: &str, extra_flags: &[&str]) -> Result<()> {
    let (compiler, flags) = recipe.command.split_first().context("no compiler")?;
    let own_flags = match compiler.as_str() {
        "rustc" => &["-Clink-arg=-Wl,--emit-relocs"][..],
        _ => &["-Wl,--emit-relocs", "-w"],
    };
    succeed(
        command(compiler)
            .current_dir(folder)
            .args(flags)
            .arg(&recipe.source)
            .args(extra_flags)
            .args(&recipe.flags)
            .args(own_flags)
            .args(["-o", file]),
    )?;
    if let Some((tool, arguments)) = recipe.then.split_first() {
        succeed(command(tool).current_dir(folder).args(arguments).arg(file))?;
    }
    Ok(())
}
