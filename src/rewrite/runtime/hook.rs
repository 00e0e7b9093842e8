//! Makes a start-up routine the first code of the file to run.

use anyhow::{Context, Result, bail};
use object::elf;
use relace_linker::EdgeKind;

use crate::binary::{Elf, Input, notes};
use crate::isa::Environment;
use crate::rewrite::emit::Patch;

#[derive(Clone, Copy)]
pub(super) struct Hook {
    /// What ran first before.
    pub(super) original: Option<u64>,
    pub(super) environment: Environment,
    /// The value of the `.dynamic` entry that becomes `DT_INIT`; `None` for the entry point.
    slot: Option<u64>,
}

impl Hook {
    pub(super) fn find(input: &Input) -> Result<Self> {
        let file = &input.file;
        refuse_other_systems(file)?;

        if file.is_program() {
            return Ok(Self {
                original: Some(file.entry()),
                environment: Environment::OnStack,
                slot: None,
            });
        }
        let mentions =
            |text: &[u8]| memchr::memmem::find(input.dynamic_symbols.strings, text).is_some();
        let is_for_glibc =
            mentions(b"GLIBC_") || mentions(b"__gmon_start__") || mentions(b"libc.so.6");
        let environment = if is_for_glibc {
            Environment::ThirdArgument
        } else {
            Environment::Unavailable
        };
        // The loader needs neither the count of relative relocations nor the size of a symbol.
        let spare = || {
            spare_entry(file).or_else(|| {
                file.dynamic_entry(elf::DT_RELACOUNT)
                    .or_else(|| file.dynamic_entry(elf::DT_SYMENT))
                    .map(|it| it.0)
            })
        };
        let init = file.dynamic_entry(elf::DT_INIT);
        let slot = init
            .map(|it| it.0)
            .or_else(spare)
            .context("its .dynamic has no room for a start-up hook")?;
        Ok(Self {
            original: init.map(|it| it.1),
            environment,
            slot: Some(slot),
        })
    }

    /// Points the hook at `routine`, in `entry` or in `patches`.
    pub(super) fn install(&self, routine: u64, entry: &mut u64, patches: &mut Vec<Patch>) {
        let Some(slot) = self.slot else {
            *entry = routine;
            return;
        };
        patches.retain(|patch| patch.place != slot);
        patches.push(Patch::field(
            slot - 8,
            EdgeKind::Pointer64,
            elf::DT_INIT.0 as u64,
        ));
        patches.push(Patch::field(slot, EdgeKind::Pointer64, routine));
    }
}

/// The terminator, if another follows it.
fn spare_entry(file: &Elf) -> Option<u64> {
    let section = file.section_of_kind(elf::SHT_DYNAMIC)?;
    let terminator = section.address + 16 * file.dynamic_entries().count() as u64;
    (terminator + 32 <= section.range().end && file.read_u64(terminator + 16) == Some(0))
        .then_some(terminator + 8)
}

fn refuse_other_systems(file: &Elf) -> Result<()> {
    const SYSTEMS: [(u8, &str); 5] = [
        (2, "NetBSD"),
        (6, "Solaris"),
        (9, "FreeBSD"),
        (12, "OpenBSD"),
        (u8::MAX, "DragonFly"),
    ];
    let abi = file.header.e_ident.os_abi;
    let has_note = |owner: &str| {
        file.sections
            .iter()
            .flat_map(notes)
            .any(|note| note.owner == owner.as_bytes())
    };
    let by_note = SYSTEMS.iter().find(|(_, name)| has_note(name));
    let by_header = SYSTEMS[..4].iter().find(|(number, _)| *number == abi.0);
    let system = match by_note.or(by_header) {
        Some((_, name)) => name,
        None if matches!(abi, elf::ELFOSABI_NONE | elf::ELFOSABI_GNU) => return Ok(()),
        None => "another system",
    };
    bail!("it is marked for {system}, and the start-up routine makes Linux's system calls")
}
