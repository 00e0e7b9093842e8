//! Reads the `//@` directives of a corpus program. `docs/internals/testing.md` describes them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

/// One way to build a corpus program, and what is expected of it.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
    /// `PROGRAM::BUILD`.
    pub name: String,
    /// The program's only source file.
    pub source: PathBuf,
    /// The compiler and its flags.
    pub command: Vec<String>,
    /// Flags that follow the source file, such as libraries.
    pub flags: Vec<String>,
    /// If set, the source is also built as a shared library, with these extra flags.
    pub library: Option<Vec<String>>,
    /// A command that edits each linked file, whose path is appended.
    pub then: Vec<String>,
    /// Flags that every rewrite gets.
    pub rewrite_flags: Vec<String>,
    /// Symbols or sections that prove that the toolchain made the hazard.
    pub has: Vec<String>,
    /// Functions that must move, and whose new body must run.
    pub moved: Vec<String>,
    /// Functions whose old bodies nothing may reach, given relocations.
    pub reclaimed: Vec<String>,
    /// Functions that must be pinned, with the reason as the report spells it.
    pub pinned: Vec<(String, String)>,
    /// Functions of which nothing is expected without kept relocations.
    pub needs_relocations: Vec<String>,
    /// Functions of which nothing is expected in a stripped file.
    pub needs_symbols: Vec<String>,
    /// The symbols at both ends of a range of the executable where no byte may change.
    pub exclude: Option<(String, String)>,
}

impl Recipe {
    /// The outside programs that this build runs.
    pub fn tools(&self) -> Vec<&str> {
        let linkers = self.command.iter().filter_map(|flag| {
            Some(match flag.split_once("-fuse-ld=")?.1 {
                "gold" => "ld.gold",
                "lld" => "ld.lld",
                "mold" => "ld.mold",
                _ => "ld",
            })
        });
        let programs = self.command.first().into_iter().chain(self.then.first());
        programs.map(String::as_str).chain(linkers).collect()
    }

    fn apply(&mut self, key: &str, words: Vec<String>) -> Result<()> {
        match key {
            "flags" => self.flags.extend(words),
            "library" => self.library = Some(words),
            "then" => self.then = words,
            "rewrite" => self.rewrite_flags.extend(words),
            "has" => self.has.extend(words),
            "moved" => self.moved.extend(words),
            "reclaimed" => self.reclaimed.extend(words),
            "pinned" => {
                let [function, reason] = &words[..] else {
                    bail!("expected a function and a reason");
                };
                self.pinned.push((function.clone(), reason.clone()));
            }
            "needs-relocations" => self.needs_relocations.extend(words),
            "needs-symbols" => self.needs_symbols.extend(words),
            "exclude" => {
                let [start, end] = &words[..] else {
                    bail!("expected two symbols");
                };
                self.exclude = Some((start.clone(), end.clone()));
            }
            _ => bail!("unknown directive"),
        }
        Ok(())
    }
}

/// Every build of every corpus program, in order of file name.
pub fn all_recipes() -> Result<Vec<Recipe>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("programs");
    let mut sources = fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    sources.sort();
    let mut recipes = Vec::new();
    for source in sources {
        recipes.extend(read(&source).with_context(|| source.display().to_string())?);
    }
    Ok(recipes)
}

/// The build named `PROGRAM::BUILD`.
pub fn recipe(name: &str) -> Result<Recipe> {
    let found = all_recipes()?
        .into_iter()
        .find(|recipe| recipe.name == name);
    found.with_context(|| format!("the corpus has no {name}"))
}

/// The builds of the program at `source`.
pub fn read(source: &Path) -> Result<Vec<Recipe>> {
    let program = source.file_stem().context("no file name")?.display();
    let mut recipes = Vec::new();
    for line in fs::read_to_string(source)?.lines() {
        if let Some(directive) = line.strip_prefix("//@") {
            add_directive(&mut recipes, directive).with_context(|| line.to_owned())?;
        }
    }
    ensure!(!recipes.is_empty(), "no build directive");
    for recipe in &mut recipes {
        ensure!(!recipe.moved.is_empty(), "{} moves nothing", recipe.name);
        recipe.name = format!("{program}::{}", recipe.name);
        recipe.source = source.to_owned();
    }
    Ok(recipes)
}

fn add_directive(recipes: &mut Vec<Recipe>, directive: &str) -> Result<()> {
    let (head, body) = directive.split_once(':').context("no colon")?;
    let words: Vec<String> = body.split_whitespace().map(str::to_owned).collect();
    let head: Vec<&str> = head.split_whitespace().collect();
    match head[..] {
        [] => bail!("no directive"),
        ["build", name] => recipes.push(Recipe {
            name: name.to_owned(),
            command: words,
            ..Recipe::default()
        }),
        [key] => {
            ensure!(!recipes.is_empty(), "builds come first");
            for recipe in recipes {
                recipe.apply(key, words.clone())?;
            }
        }
        [key, ref builds @ ..] => {
            for build in builds {
                let recipe = recipes.iter_mut().find(|recipe| recipe.name == *build);
                let recipe = recipe.with_context(|| format!("no build named {build}"))?;
                recipe.apply(key, words.clone())?;
            }
        }
    }
    Ok(())
}
