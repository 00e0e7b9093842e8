//! The rules of the source tree. Each is also shown to fail on a small tree that breaks it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;
use walkdir::WalkDir;

/// The folders of `src/`. Each may import those before it.
const FOLDERS: [&str; 10] = [
    "support", "formats", "ir", "isa", "binary", "analysis", "profile", "rewrite", "verify",
    "commands",
];
/// The verifier must not share the rewriter's mistakes, so it may import only these.
const VERIFIER_IMPORTS: [&str; 3] = ["support", "formats", "verify"];
const CPU_FOLDERS: [&str; 3] = ["src/isa/", "src/verify/isa/", "linker/src/arch/"];
/// Other tools' flags, which Relace accepts by their names.
const FOREIGN_FLAGS: &str = "src/cli/bolt_flags/";

/// A file's path from the top of the repository, and its text.
type Source = (String, String);

fn sources() -> Result<Vec<Source>> {
    let top = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut files = Vec::new();
    for entry in ["src", "linker/src"]
        .into_iter()
        .flat_map(|it| WalkDir::new(top.join(it)))
    {
        let path = entry?.into_path();
        if path.extension().is_some_and(|it| it == "rs") {
            let name = path.strip_prefix(top)?.display().to_string();
            files.push((name, fs::read_to_string(&path)?));
        }
    }
    assert!(files.len() > 300, "the source has moved");
    Ok(files)
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).unwrap()
}

/// Comments may give examples from any CPU, and link to anything.
fn code_of(text: &str) -> String {
    static COMMENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?m)(^|\s)//.*"));
    COMMENT.replace_all(text, "").into_owned()
}

/// What a file names at the root of its crate, through `crate::` or enough `super::`.
fn imports(path: &str, text: &str) -> Vec<String> {
    static PATH: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"\b(crate::|(?:super::)+)(\w+|\{|\*)"));
    let depth = path.matches('/').count() - usize::from(path.ends_with("/mod.rs"));
    let code = code_of(text);
    let at_root = PATH.captures_iter(&code).filter(|found| {
        // An inline module, as for tests, takes one `super` more, so only the name can tell.
        let climbs = found[1].matches("super").count();
        climbs == 0 || climbs > depth || (climbs == depth && FOLDERS.contains(&&found[2]))
    });
    at_root.map(|found| found[2].to_owned()).collect()
}

fn forbidden_imports(files: &[Source]) -> Vec<String> {
    let mut faults = Vec::new();
    for (path, text) in files {
        let Some(inside) = path.strip_prefix("src/") else {
            continue;
        };
        let own = inside.split('/').next().unwrap_or_default();
        let allowed: &[&str] = match (own, FOLDERS.iter().position(|&it| it == own)) {
            ("lib.rs" | "main.rs", _) => continue,
            // It belongs to the binary, which sees the library as any user does.
            ("cli", _) => &["cli"],
            ("verify", _) => &VERIFIER_IMPORTS,
            (_, Some(position)) => &FOLDERS[..=position],
            (_, None) => {
                faults.push(format!("{path} lies in no known folder"));
                continue;
            }
        };
        let mut names = imports(path, text);
        names.retain(|name| !allowed.contains(&name.as_str()));
        faults.extend(names.iter().map(|name| format!("{path} imports {name}")));
    }
    faults
}

fn named_cpus(files: &[Source]) -> Vec<String> {
    let cpu = pattern(r"(?i)x86|amd64|i386|aarch64|arm64|risc.?v|iced");
    let is_exempt = |path: &str| {
        CPU_FOLDERS
            .iter()
            .chain([&FOREIGN_FLAGS])
            .any(|it| path.starts_with(it))
    };
    let others = files.iter().filter(|(path, _)| !is_exempt(path));
    let faults = others.filter_map(|(path, text)| {
        // As part of a longer word, as in "spliced", it is something else.
        let code = code_of(text);
        let mut found = cpu.find_iter(&code);
        let name = found.find(|it| {
            !code[..it.start()].ends_with(char::is_lowercase) || it.as_str() != "iced"
        })?;
        Some(format!("{path} names {}", name.as_str()))
    });
    faults.collect()
}

fn repeated_type_names(files: &[Source]) -> Vec<String> {
    let definition =
        pattern(r"(?m)^(?: *(?:pub\S* )?(?:struct|enum|trait)|(?:pub\S* )?type) (\w+)");
    let (mut homes, mut faults) = (BTreeMap::new(), Vec::new());
    for (path, text) in files {
        for found in definition.captures_iter(&code_of(text)) {
            let key = (path.starts_with("linker"), found[1].to_owned());
            if let Some(other) = homes.insert(key, path) {
                faults.push(format!("{} is defined in {other} and in {path}", &found[1]));
            }
        }
    }
    faults
}

fn tree(files: &[(&str, &str)]) -> Vec<Source> {
    files
        .iter()
        .map(|&(path, text)| (path.into(), text.into()))
        .collect()
}

#[test]
fn each_folder_imports_only_those_before_it() -> Result<()> {
    assert_eq!(forbidden_imports(&sources()?), [""; 0]);
    for (path, text) in [
        ("src/verify/flow.rs", "use crate::rewrite::plan::Plan;"),
        (
            "src/verify/flow.rs",
            "fn f() { crate::binary::Elf::parse(x); }",
        ),
        ("src/verify/mod.rs", "use super::isa::Isa;"),
        (
            "src/verify/isa/mod.rs",
            "use super::super::analysis::Survey;",
        ),
        ("src/binary/mod.rs", "use crate::analysis::Survey;"),
        ("src/rewrite/mod.rs", "use crate::Options;"),
        ("src/ir/mod.rs", "use crate::{support, commands};"),
        ("src/loose.rs", ""),
    ] {
        assert_eq!(
            forbidden_imports(&tree(&[(path, text)])).len(),
            1,
            "{path}: {text}"
        );
    }
    Ok(())
}

#[test]
fn no_cpu_is_named_outside_its_folders() -> Result<()> {
    assert_eq!(named_cpus(&sources()?), [""; 0]);
    for (path, text) in [
        (
            "src/analysis/mod.rs",
            "match kind { elf::R_X86_64_PC32 => {} }",
        ),
        ("src/verify/flow.rs", "use iced_x86::Decoder;"),
        ("src/rewrite/emit/mod.rs", "if isa.name == \"RISC-V\" {}"),
        ("linker/src/stages/fixup.rs", "fn fix_aarch64() {}"),
    ] {
        assert_eq!(
            named_cpus(&tree(&[(path, text)])).len(),
            1,
            "{path}: {text}"
        );
    }
    Ok(())
}

#[test]
fn each_type_has_a_name_that_is_unique_in_its_crate() -> Result<()> {
    assert_eq!(repeated_type_names(&sources()?), [""; 0]);
    let twins = [
        ("src/ir/a.rs", "pub(crate) struct Row;"),
        ("src/cli/b.rs", "enum Row {}"),
    ];
    assert_eq!(repeated_type_names(&tree(&twins)).len(), 1);
    Ok(())
}

#[test]
fn each_file_opens_by_saying_what_it_is_for() -> Result<()> {
    for (path, text) in sources()? {
        let opening = text.lines().next().unwrap_or_default();
        assert!(
            opening.starts_with("//! ") && !opening.contains("TODO"),
            "{path}"
        );
    }
    Ok(())
}
