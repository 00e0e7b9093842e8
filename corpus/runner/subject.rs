//! A built program in all its variants.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use relace_harness::build::{Built, EXECUTABLE, Variant};
use relace_harness::elf::Elf;
use relace_harness::program::Recipe;

pub struct Subject<'a> {
    pub recipe: &'a Recipe,
    pub folder: &'a Path,
    pub built: Built,
    /// Each of the built files. Their symbols hold for every variant.
    pub linked: Vec<Elf>,
}

impl<'a> Subject<'a> {
    pub fn new(recipe: &'a Recipe, folder: &'a Path) -> Result<Self> {
        let built = Built::new(recipe, &folder.join("linked"))?;
        let read = |name| Elf::read(&built.folder.join(name));
        let subject = Self {
            recipe,
            folder,
            linked: built.files.iter().map(read).collect::<Result<_>>()?,
            built,
        };
        for variant in Variant::ALL {
            let inputs = subject.inputs(variant);
            fs::create_dir(&inputs)?;
            for name in &subject.built.files {
                variant.derive(&subject.built.folder.join(name), &inputs.join(name))?;
            }
            let passed = subject.built.check_copy(&inputs);
            passed.with_context(|| format!("the {variant:?} variant, before rewriting"))?;
        }
        Ok(subject)
    }

    /// The folder that holds `variant` of each file.
    pub fn inputs(&self, variant: Variant) -> PathBuf {
        self.folder.join(format!("{variant:?}").to_lowercase())
    }

    /// Where no byte may change in `linked`, which is the file `name`.
    pub fn excluded(&self, name: &str, linked: &Elf) -> Result<Option<Range<u64>>> {
        let ends = self.recipe.exclude.as_ref().filter(|_| name == EXECUTABLE);
        ends.map(|(start, end)| Ok(linked.address(start)?..linked.address(end)?))
            .transpose()
    }
}
