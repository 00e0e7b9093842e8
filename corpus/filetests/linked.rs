//! Assembles and links a file test, and translates between its labels and the names that Relace sees.
//!
//! The object is linked twice, with the same addresses. One result keeps every label, even those that
//! start with `.L`, and is read only here. Relace gets the other, which has what the test asks for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use relace_harness::elf::{Elf, Symbol};
use relace_harness::process::{command, succeed};

use crate::test_file::TestFile;
use crate::{HOME, write};

pub struct LinkedFile {
    /// The file for Relace.
    pub path: PathBuf,
    labelled: Elf,
    is_stripped: bool,
}

impl LinkedFile {
    pub fn build(file: &TestFile, folder: &Path) -> Result<Self> {
        let source = write(folder, "test.s", &file.source)?;
        let (prelude, object) = (Path::new(HOME).join("prelude.inc"), folder.join("test.o"));
        let mut assembler = command("as");
        assembler.args(["--keep-locals", "--fatal-warnings", "-o"]);
        succeed(assembler.args([&object, &prelude, &source]))?;
        let link = |name: &str, symbols: &str| {
            let (path, mut linker) = (folder.join(name), command("ld"));
            linker.args(&file.linker_flags);
            linker.args([symbols, "--eh-frame-hdr", "-z", "noexecstack", "-o"]);
            succeed(linker.args([&path, &object])).map(|_| path)
        };
        Ok(Self {
            labelled: Elf::read(&link("labelled", "--discard-none")?)?,
            path: match file.is_stripped {
                true => link("input", "--strip-all")?,
                false => link("input", "--discard-locals")?,
            },
            is_stripped: file.is_stripped,
        })
    }

    fn functions(&self) -> impl Iterator<Item = &Symbol> {
        self.labelled.symbols.iter().filter(|it| it.is_function)
    }

    /// In a stripped file, Relace makes a function's name from its address.
    fn name_in_relace(&self, function: &Symbol) -> String {
        match self.is_stripped {
            true => format!("function_{:x}", function.range.start),
            false => function.name.clone(),
        }
    }

    /// What Relace calls the function that the assembly calls `name`.
    pub fn function_name(&self, name: &str) -> Result<String> {
        let function = self.functions().find(|it| it.name == name);
        let function = function.with_context(|| format!("no function is called {name}"))?;
        Ok(self.name_in_relace(function))
    }

    /// Gives functions in `text` their names from the assembly, so that no address is expected.
    pub fn restore_names(&self, text: String) -> String {
        // The highest address goes first, since a shorter one could be the start of a longer one.
        let functions = Vec::from_iter(self.functions());
        (functions.iter().rev()).fold(text, |text, it| {
            text.replace(&self.name_in_relace(it), &it.name)
        })
    }

    /// Replaces each `<LABEL>` in `profile` with fdata's `1 FUNCTION OFFSET`.
    pub fn resolve_labels(&self, profile: &str) -> Result<String> {
        let (mut resolved, mut rest) = (String::new(), profile);
        while let Some((before, after)) = rest.split_once('<') {
            let (label, after) = after.split_once('>').context("a `<` is not closed")?;
            let address = self.labelled.address(label)?;
            let function = self.functions().find(|it| it.range.contains(&address));
            let function = function.with_context(|| format!("no function holds {label}"))?;
            let (name, start) = (self.name_in_relace(function), function.range.start);
            // Profiles number the local symbols of each name.
            let number = if function.is_local && !self.is_stripped {
                "/1"
            } else {
                ""
            };
            resolved += &format!("{before}1 {name}{number} {:x}", address - start);
            rest = after;
        }
        Ok(resolved + rest)
    }
}
