//! `relace map`.

use std::fs::File;

use anyhow::Result;
use iced_x86::Mnemonic;
use relace_harness::elf::Elf;
use relace_harness::process::stdout_of;
use serde::Deserialize;

use crate::support::trace::decode;
use crate::support::{Desk, at_desk, twins};

#[derive(Debug, Deserialize, PartialEq)]
pub struct Answer {
    new_code: bool,
    pub input: Option<u64>,
    pub function: Option<String>,
    pub offset: Option<u64>,
    moved: bool,
    pub outputs: Vec<u64>,
}

pub fn ask(desk: &Desk, arguments: &str) -> Result<Vec<Answer>> {
    let lines = desk.run(&format!("relace map --json {arguments}"))?;
    Ok(lines
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?)
}

fn spelt<'a>(addresses: impl IntoIterator<Item = &'a u64>) -> String {
    addresses
        .into_iter()
        .map(|it| format!("{it:#x} "))
        .collect()
}

#[test]
fn map_leads_every_instruction_to_its_copy_and_back() -> Result<()> {
    at_desk(&[], |desk| {
        twins::build(desk, "gcc")?;
        let [_, worst, _] = twins::layouts();
        desk.run(&format!(
            "relace twins -o new -enable-bat --address-map saved {worst} -skip-funcs=second"
        ))?;
        let (old, new) = (
            Elf::read(&desk.path("twins"))?,
            Elf::read(&desk.path("new"))?,
        );
        let ran = twins::executions(desk, "new")?;
        let mut originals = twins::executions(desk, "twins")?;
        originals.retain(|&address, _| {
            decode(&old, address).is_ok_and(|it| {
                !it.is_jcc_short_or_near()
                    && !it.is_jmp_short_or_near()
                    && it.mnemonic() != Mnemonic::Nop
            })
        });
        let queries = spelt(originals.keys());
        let answers = ask(desk, &format!("new --from input {queries}"))?;
        assert!(answers.iter().filter(|it| it.moved).count() > 100);
        for ((&address, count), answer) in originals.iter().zip(&answers) {
            let copy = answer.outputs[0];
            assert_eq!(ran.get(&copy), Some(count), "{answer:x?}");
            assert_eq!(
                decode(&new, copy)?.mnemonic(),
                decode(&old, address)?.mnemonic()
            );
            assert_eq!(answer.moved, copy != address);
        }
        assert_eq!(
            ask(desk, &format!("twins --address-map saved {queries}"))?,
            answers
        );
        let copies = spelt(answers.iter().map(|it| &it.outputs[0]));
        for source in ["", "--address-map saved"] {
            let back = ask(desk, &format!("new {source} {copies}"))?;
            let place = |it: &Answer| (it.input, it.function.clone(), it.offset, it.moved);
            assert!(
                back.iter().map(place).eq(answers.iter().map(place)),
                "{source}"
            );
            assert!(back.iter().all(|it| it.new_code == it.moved));
        }

        let [main, new_main, second] = [(&old, "main"), (&new, "main"), (&old, "second")]
            .map(|(file, name)| file.address(name));
        let (main, new_main, second) = (main?, new_main?, second?);
        desk.write(
            "queries",
            format!("\u{feff}{new_main:#x}\r\n\r\n main+0 {second:X}"),
        )?;
        assert_eq!(ask(desk, "new add")?[0].function.as_deref(), Some("add/1"));
        desk.write("mixed", "main\nbad!\nmain\n")?;
        let mut mixed = desk.command("relace map new");
        let mixed = mixed.stdin(File::open(desk.path("mixed"))?).output()?;
        let answers = String::from_utf8(mixed.stdout)?.matches("moved to").count();
        assert_eq!((mixed.status.code(), answers), (Some(1), 2));
        let mut piped = desk.command("relace map new");
        assert_eq!(
            stdout_of(piped.stdin(File::open(desk.path("queries"))?))?,
            format!(
                "{new_main:#x} comes from {main:#x} (main+0x0)\n\
                 {main:#x} (main+0x0) moved to {new_main:#x}\n\
                 {second:#x} (second+0x0) did not move\n"
            )
        );
        Ok(())
    })
}
