//! `.sframe` says of each address what `.eh_frame` says.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use relace_harness::elf::Elf;
use relace_harness::relace::WORST_LAYOUT;

use super::{RELOCATIONS, rewrite, warnings, with_subject};
use crate::support::Desk;

const UNITS: [&str; 2] = [
    "g++ -O2 -Wa,--gsframe",
    "g++ -O1 -fno-omit-frame-pointer -Wa,--gsframe",
];

/// The frame address and the place of `rbp`, from each address on at which readelf lists a row.
fn rows(desk: &Desk, table: &str) -> Result<BTreeMap<u64, [String; 2]>> {
    let (mut rows, mut column) = (BTreeMap::new(), None);
    for line in desk.run(&format!("readelf {table} new"))?.lines() {
        let words = Vec::from_iter(line.split_whitespace());
        let frame = |word: &str| word.replace("rsp", "sp").replace("rbp", "fp");
        match words[..] {
            ["LOC" | "STARTPC", ..] => {
                column = words.iter().position(|it| ["rbp", "FP"].contains(it))
            }
            // An entry that changes nothing lists no row.
            [.., "FDE", _, range] => {
                rows.insert(
                    u64::from_str_radix(&range[3..19], 16)?,
                    ["sp+8".into(), "u".into()],
                );
            }
            [address, cfa, ..] if address.len() == 16 && !address.ends_with("00000000") => {
                let saved = column.and_then(|it| words.get(it)).unwrap_or(&"u");
                rows.insert(
                    u64::from_str_radix(address, 16)?,
                    [frame(cfa), saved.to_string()],
                );
            }
            _ => {}
        }
    }
    Ok(rows)
}

#[test]
fn it_describes_the_new_code_even_where_old_code_was() -> Result<()> {
    with_subject(UNITS, RELOCATIONS, &[], |desk| {
        for flags in [WORST_LAYOUT, &["-reorder-blocks=reverse", "-use-old-text"]] {
            let report = rewrite(desk, &[flags, &["--verify"]].concat())?.report;
            assert_eq!(warnings(desk)?, [""; 0]);
            let (simple, full) = (
                rows(desk, "--sframe")?,
                rows(desk, "--debug-dump=frames-interp")?,
            );
            let output = Elf::read(&desk.path("new"))?;
            let functions = output
                .symbols
                .iter()
                .filter(|it| it.name.starts_with("_Z") && simple.contains_key(&it.range.start));
            for address in functions.flat_map(|it| it.range.clone()) {
                let at = |rows: &BTreeMap<u64, [String; 2]>| {
                    rows.range(..=address).next_back().map(|it| it.1.clone())
                };
                assert_eq!(at(&simple), at(&full), "{address:#x}");
            }
            let moved = report
                .functions
                .iter()
                .filter(|it| it.name.starts_with("_Z"));
            let entries = Vec::from_iter(moved.filter_map(|it| it.output_address));
            assert!(entries.len() > 4 && entries.iter().all(|it| simple.contains_key(it)));
        }
        Ok(())
    })
}

#[test]
fn one_that_cannot_be_updated_keeps_its_code() -> Result<()> {
    with_subject(UNITS, RELOCATIONS, &[], |desk| {
        let mut app = Elf::read(&desk.path("app"))?;
        let table = app.section(".sframe").context("no table")?;
        let version = table.file_range.start + 2;
        app.bytes[version] = 99;
        desk.write("app", app.bytes)?;
        rewrite(desk, &["-use-old-text"])?;
        let said = warnings(desk)?.join("\n");
        assert!(
            said.contains("not reused: .sframe") && said.contains("kept .sframe"),
            "{said}"
        );
        Ok(())
    })
}
