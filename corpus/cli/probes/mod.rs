//! Probes follow their code, and no other table of code addresses goes stale in silence.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use iced_x86::Mnemonic;
use relace_harness::elf::Elf;

use crate::support::trace::decode;
use crate::support::{Desk, at_desk, messages, twins};

/// How often each of SystemTap's probes is passed in a run of `program`.
fn hits(desk: &Desk, program: &str) -> Result<BTreeMap<String, u64>> {
    let file = Elf::read(&desk.path(program))?;
    let ran = twins::executions(desk, program)?;
    let mut hits = BTreeMap::new();
    for note in desk
        .run(&format!("readelf -n {program}"))?
        .split("Name: ")
        .skip(1)
    {
        let words: Vec<_> = note.split_whitespace().collect();
        let address = u64::from_str_radix(words[2].trim_matches(',').trim_start_matches("0x"), 16)?;
        assert_eq!(
            file.loaded(&(address..address + 1))?,
            [0x90],
            "{address:#x}"
        );
        *hits.entry(words[0].to_owned()).or_default() += ran.get(&address).unwrap_or(&0);
    }
    Ok(hits)
}

#[test]
fn static_probes_are_hit_as_often_as_in_the_input() -> Result<()> {
    at_desk(&["readelf", "objcopy"], |desk| {
        twins::build(desk, "gcc")?;
        let expected = BTreeMap::from([("rare".into(), 77), ("start".into(), 10)]);
        assert_eq!(hits(desk, "twins")?, expected);
        desk.run("objcopy --remove-relocations=.text --remove-relocations=.init twins bare")?;
        for input in ["twins", "bare"] {
            for layout in twins::layouts()
                .into_iter()
                .chain([twins::with_passes(&[]), twins::with_veneers()])
            {
                desk.run(&format!("relace {input} -o new {layout}"))?;
                assert_eq!(hits(desk, "new")?, expected, "{input} {layout}");
            }
        }
        Ok(())
    })
}

#[test]
fn an_old_body_that_can_run_keeps_its_probes() -> Result<()> {
    at_desk(&["readelf"], |desk| {
        desk.write("old.c", include_str!("old_body.c"))?;
        desk.run("gcc -O2 old.c -o old")?;
        let expected = BTreeMap::from([("entry".into(), 2), ("inner".into(), 2)]);
        assert_eq!(hits(desk, "old")?, expected);
        desk.run("relace old -o new -lite=0 --report report.json")?;
        let function = desk.reported("leaps")?;
        let old_end = function.address + function.size;
        let ran = twins::executions(desk, "new")?;
        assert!(function.output_address.is_some() && ran.contains_key(&(old_end - 1)));
        assert_eq!(hits(desk, "new")?, expected);
        Ok(())
    })
}

/// The addresses of each pseudo probe, as llvm-profgen decodes them.
fn pseudo_probes(desk: &Desk, program: &str) -> Result<BTreeMap<String, Vec<u64>>> {
    let listing = desk.run(&format!(
        "llvm-profgen --binary={program} --show-pseudo-probe --show-disassembly-only \
         --perfscript=/dev/null --output=/dev/null"
    ))?;
    let (mut probes, mut waiting) = (BTreeMap::<_, Vec<u64>>::new(), Vec::new());
    for line in listing.lines().map(str::trim) {
        if let Some(probe) = line.strip_prefix("[Probe]:") {
            waiting.push(probe.trim().to_owned());
        } else if let Some((address, _)) = line.split_once(":\t")
            && let Ok(address) = u64::from_str_radix(address, 16)
        {
            waiting
                .drain(..)
                .for_each(|it| probes.entry(it).or_default().push(address));
        }
    }
    Ok(probes)
}

#[test]
fn pseudo_probes_lie_at_the_copies_of_their_instructions() -> Result<()> {
    at_desk(&["clang", "llvm-profgen"], |desk| {
        twins::build(desk, "clang -g -fpseudo-probe-for-profiling")?;
        let old = Elf::read(&desk.path("twins"))?;
        let (before, ran_before) = (
            pseudo_probes(desk, "twins")?,
            twins::executions(desk, "twins")?,
        );
        assert!(before.len() > 50 && before.keys().any(|it| it.contains("Inlined")));
        // Folded functions would share their probes' counts.
        let promoting = twins::with_passes(&["-icf"]);
        for layout in twins::layouts()
            .iter()
            .chain([&promoting, &twins::with_veneers()])
        {
            let said = messages(&mut desk.command(&format!("relace twins -o new {layout}")))?;
            assert!(!said.contains("pseudo_probe"), "{said}");
            let new = Elf::read(&desk.path("new"))?;
            let (after, ran) = (pseudo_probes(desk, "new")?, twins::executions(desk, "new")?);
            assert!(after.keys().all(|probe| before.contains_key(probe)));
            let is_doubled = |(probe, copies): (&String, &Vec<u64>)| {
                let calls = copies.iter().filter_map(|&it| decode(&new, it).ok());
                let direct = calls.filter(|it| it.is_call_near()).count();
                probe.contains("IndirectCall") && direct > 0 && copies.len() == 2 * direct
            };
            assert_eq!(
                after.iter().any(is_doubled),
                layout == &promoting,
                "{layout}"
            );
            for (probe, addresses) in &before {
                let instructions = addresses.iter().map(|&it| decode(&old, it));
                let mnemonics = instructions
                    .map(|it| Ok(it?.mnemonic()))
                    .collect::<Result<Vec<_>>>()?;
                let may_vanish = |it: &Mnemonic| matches!(it, Mnemonic::Jmp | Mnemonic::Nop);
                if mnemonics.iter().any(may_vanish)
                    && (!probe.contains("Call") || layout == &promoting)
                {
                    continue;
                }
                let copies = after.get(probe).with_context(|| format!("lost {probe}"))?;
                let passes = |addresses: &[u64], ran: &BTreeMap<u64, u64>| -> u64 {
                    addresses.iter().filter_map(|it| ran.get(it)).sum()
                };
                assert_eq!(
                    passes(copies, &ran),
                    passes(addresses, &ran_before),
                    "{probe}"
                );
                for &copy in copies {
                    let copy = decode(&new, copy)?;
                    assert!(
                        mnemonics.contains(&copy.mnemonic()) || copy.is_jcc_short_or_near(),
                        "{probe}"
                    );
                }
            }
        }
        Ok(())
    })
}

#[test]
fn other_tables_are_dropped_or_named_or_pin_their_functions() -> Result<()> {
    at_desk(&["clang", "strip"], |desk| {
        desk.write(
            "own.s",
            ".section .own_table,\"\"\n.quad spin\n.section .note.GNU-stack,\"\"\n",
        )?;
        let tables = "-fstack-size-section -fbasic-block-address-map -fpseudo-probe-for-profiling";
        desk.run(&format!(
            "clang -O2 -Wl,-q {tables} lopsided.c own.s -o app"
        ))?;
        let said = messages(&mut desk.command("relace app -o new -lite=0"))?;
        let new = Elf::read(&desk.path("new"))?;
        for name in [".stack_sizes", ".llvm_bb_addr_map"] {
            assert!(said.contains(&format!("dropped {name}")) && new.section(name).is_none());
        }
        assert!(
            said.contains("kept .own_table, which describes only the old code"),
            "{said}"
        );
        desk.run("strip app")?;
        let said = messages(&mut desk.command("relace app -o new -lite=0"))?;
        assert!(said.contains("dropped .pseudo_probe,"), "{said}");

        desk.write("mapped.ll", STACK_MAP)?;
        desk.run("clang -O2 -c -fxray-instrument -fxray-instruction-threshold=1 lopsided.c")?;
        desk.run("clang -O2 -Wl,-q -no-pie lopsided.o mapped.ll -o app")?;
        desk.run("relace app -o new -lite=0 --report report.json")?;
        for name in ["spin", "mapped"] {
            assert_eq!(
                desk.reported(name)?.reason.as_deref(),
                Some("instruction_address_used")
            );
        }
        assert!(desk.reported("walk")?.output_address.is_some());
        Ok(())
    })
}

const STACK_MAP: &str = "
declare void @llvm.experimental.stackmap(i64, i32, ...)
define void @mapped(i64 %value) {
  call void (i64, i32, ...) @llvm.experimental.stackmap(i64 1, i32 0, i64 %value)
  ret void
}";
