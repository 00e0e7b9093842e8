//! Runs LLVM's and GNU's checkers of DWARF on a file and on the one that it was made from.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::elf::Elf;
use crate::process::{command_for, succeed};

const DUMPS: &str =
    "--debug-dump=no-follow-links,info,abbrev,rawline,Ranges,aranges,addr,frames,macro,gdb_index";

/// The checkers report no kind of problem in `new` that they do not report in `old`.
pub fn check(old: &Path, new: &Path) -> Result<()> {
    let mut known = readelf(old)?;
    // It cannot read the index of a package of version 5, and then takes bytes for anything.
    let is_lost =
        old.extension() == Some("dwp".as_ref()) && known.iter().any(|it| it.contains("bogus"));
    let mut found = if is_lost {
        BTreeSet::new()
    } else {
        readelf(new)?
    };
    known.extend(verify(old)?);
    found.extend(verify(new)?);
    let fresh: Vec<_> = found.difference(&known).collect();
    ensure!(
        fresh.is_empty(),
        "{} has new problems: {fresh:#?}",
        new.display()
    );
    Ok(())
}

fn readelf(file: &Path) -> Result<BTreeSet<String>> {
    // readelf 2.40 misreads sound locations if they are of two versions, or split in version 5.
    let elf = Elf::read(file)?;
    let has = |name| elf.section(name).is_some();
    let is_misread = has(".debug_loclists.dwo") || has(".debug_loc") && has(".debug_loclists");
    let locations = (!is_misread).then_some("--debug-dump=loc");
    messages(
        command_for(file, "readelf")?
            .arg(DUMPS)
            .args(locations)
            .arg(file)
            .stdout(Stdio::null()),
    )
}

fn verify(file: &Path) -> Result<BTreeSet<String>> {
    let copy = tempfile::NamedTempFile::new()?.into_temp_path();
    succeed(
        command_for(file, "objcopy")?
            .arg("--decompress-debug-sections")
            .args([file, &copy]),
    )?;
    hide_call_sites(&copy)?;
    // The verifier goes on into the split units, so those are edited in place for a while.
    let mut originals = Vec::new();
    for folder in [file.with_file_name(""), file.with_added_extension("dwo")] {
        for entry in fs::read_dir(folder).into_iter().flatten() {
            let path = entry?.path();
            if path.is_file() && path.extension() == Some("dwo".as_ref()) {
                originals.push((fs::read(&path)?, path.clone()));
                hide_call_sites(&path)?;
            }
        }
    }
    let package = (
        file.with_added_extension("dwp"),
        copy.with_added_extension("dwp"),
    );
    let package_copy = tempfile::TempPath::try_from_path(&package.1)?;
    if package.0.exists() {
        fs::copy(&package.0, &package_copy)?;
        hide_call_sites(&package_copy)?;
    }
    let found = messages(
        command_for(file, "llvm-dwarfdump")?
            .arg("--verify")
            .arg(&copy),
    );
    originals
        .iter()
        .try_for_each(|(bytes, path)| fs::write(path, bytes))?;
    found
}

/// The errors and warnings of `command`, without their numbers and paths.
fn messages(command: &mut Command) -> Result<BTreeSet<String>> {
    let output = command.output()?;
    ensure!(
        matches!(output.status.code(), Some(0 | 1)),
        "{:?} ended with {}",
        command.get_args().collect::<Vec<_>>(),
        output.status
    );
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).to_lowercase();
    let messages = text
        .lines()
        .filter(|line| line.contains("error: ") || line.contains("warning: "));
    let is_word = |word: &&str| !word.contains(|it: char| it.is_ascii_digit() || it == '/');
    Ok(messages
        .map(|line| {
            line.split_whitespace()
                .filter(is_word)
                .collect::<Vec<_>>()
                .join(" ")
        })
        .collect())
}

/// LLVM 22's verifier never returns from a call site in a lexical block, where GCC puts them.
/// Under a neighbouring tag their attributes are still checked.
fn hide_call_sites(file: &Path) -> Result<()> {
    const CALL_SITES: [u64; 2] = [0x48, 0x4109];
    const IMPLICIT_CONSTANT: u64 = 0x21;
    let Elf {
        mut bytes,
        sections,
        ..
    } = Elf::read(file)?;
    for section in sections
        .iter()
        .filter(|it| it.name.starts_with(".debug_abbrev"))
    {
        let mut position = section.file_range.start;
        while position < section.file_range.end {
            if leb128(&bytes, &mut position)? == 0 {
                continue;
            }
            let tag = position;
            if CALL_SITES.contains(&leb128(&bytes, &mut position)?) {
                bytes[tag] += 1;
            }
            position += 1;
            while let (1.., form) = (
                leb128(&bytes, &mut position)?,
                leb128(&bytes, &mut position)?,
            ) {
                if form == IMPLICIT_CONSTANT {
                    leb128(&bytes, &mut position)?;
                }
            }
        }
    }
    Ok(fs::write(file, bytes)?)
}

fn leb128(bytes: &[u8], position: &mut usize) -> Result<u64> {
    let rest = &bytes[*position..];
    let size = 1 + rest
        .iter()
        .position(|it| it & 0x80 == 0)
        .context("a number has no end")?;
    *position += size;
    Ok(rest[..size]
        .iter()
        .rfold(0, |value, it| value << 7 | u64::from(it & 0x7f)))
}
