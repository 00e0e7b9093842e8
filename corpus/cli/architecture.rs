//! Rules about the source tree.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use regex::Regex;
use walkdir::WalkDir;

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The path below `src/` and the text of each Rust file there.
fn files() -> Result<Vec<(PathBuf, String)>> {
    let mut files = Vec::new();
    for entry in WalkDir::new(source()) {
        let path = entry?.into_path();
        if path.extension().is_some_and(|it| it == "rs") {
            let text = fs::read_to_string(&path)?;
            files.push((path.strip_prefix(source())?.to_owned(), text));
        }
    }
    Ok(files)
}

#[test]
fn only_the_x86_module_names_the_decoder() -> Result<()> {
    let mut users = files()?;
    users.retain(|(_, text)| text.contains("iced_x86"));
    assert!(!users.is_empty(), "the decoder has another name now");
    for (path, _) in users {
        assert!(path.starts_with("x86"), "{}", path.display());
    }
    Ok(())
}

/// The modules of the library as `docs/architecture.md` lists them.
fn documented_order() -> Result<Vec<&'static str>> {
    let page = include_str!("../../docs/architecture.md");
    let (_, section) = page.split_once("## Modules").context("no such heading")?;
    let section = section.lines().take_while(|line| !line.starts_with("## "));
    let list = section.filter(|line| line.starts_with("    "));
    Ok(list.flat_map(str::split_whitespace).collect())
}

#[test]
fn each_module_uses_only_those_before_it() -> Result<()> {
    let (order, root) = (
        documented_order()?,
        fs::read_to_string(source().join("lib.rs"))?,
    );
    let word = Regex::new(r"\w+")?;
    let mut homes = BTreeMap::new();
    for found in Regex::new(r"mod (\w+);")?.captures_iter(&root) {
        let (_, [module]) = found.extract();
        let position = order.iter().position(|&it| it == module);
        homes.insert(
            module,
            position.with_context(|| format!("{module} is not listed"))?,
        );
    }
    assert_eq!(homes.len(), order.len(), "a listed module is gone");
    for found in Regex::new(r"pub use (\w+)::([^;]*);")?.captures_iter(&root) {
        let (_, [module, items]) = found.extract();
        if let Some(&home) = homes.get(module) {
            homes.extend(word.find_iter(items).map(|item| (item.as_str(), home)));
        }
    }

    let (comment, path) = (Regex::new("//.*")?, Regex::new(r"crate::(\w+|\{[^;]*\})")?);
    let mut uses = 0;
    for (file, text) in files()? {
        let top = file.iter().next().and_then(|it| Path::new(it).file_stem());
        let Some(own) = order
            .iter()
            .position(|&it| top.is_some_and(|top| top == it))
        else {
            continue;
        };
        for found in path.captures_iter(&comment.replace_all(&text, "")) {
            for &home in word
                .find_iter(&found[1])
                .filter_map(|it| homes.get(it.as_str()))
            {
                assert!(home <= own, "{} uses {}", file.display(), order[home]);
                uses += 1;
            }
        }
    }
    assert!(uses > order.len(), "paths are spelt differently now");
    Ok(())
}
