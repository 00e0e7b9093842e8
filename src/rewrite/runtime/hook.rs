//! Makes a start-up routine the first code of the file to run.
//!
//! In a program, the routine becomes the entry point. In a library it becomes `DT_INIT`, which the
//! loader calls before the constructors. `.dynamic` cannot grow, so a library without that entry
//! must give up another for it.

use anyhow::{Context, Result, bail};
use object::elf;
use relace_linker::EdgeKind;

use crate::binary::{Elf, Input, notes};
use crate::isa::Environment;
use crate::rewrite::emit::Patch;

/// Where a start-up routine is attached to the file.
#[derive(Clone, Copy)]
pub(super) struct StartUpHook {
    /// The input address of the code that ran first before, at which the routine must go on.
    pub(super) original: Option<u64>,
    /// Where the routine will find the environment variables.
    pub(super) environment: Environment,
    /// The address of the value field of the `.dynamic` entry that becomes `DT_INIT`. `None` in a
    /// program.
    init_value: Option<u64>,
}

impl StartUpHook {
    pub(super) fn find(input: &Input) -> Result<Self> {
        let file = &input.file;
        refuse_other_systems(file)?;

        if file.is_program() {
            return Ok(Self {
                original: Some(file.entry()),
                environment: Environment::OnStack,
                init_value: None,
            });
        }
        // glibc passes the environment to `DT_INIT`, and other loaders may pass nothing.
        let mentions =
            |text: &[u8]| memchr::memmem::find(input.dynamic_symbols.strings, text).is_some();
        let is_for_glibc =
            mentions(b"GLIBC_") || mentions(b"__gmon_start__") || mentions(b"libc.so.6");
        let environment = if is_for_glibc {
            Environment::ThirdArgument
        } else {
            Environment::Unavailable
        };
        // The loader works without `DT_RELACOUNT` and `DT_SYMENT`, so either can be given up.
        let spare = || {
            spare_entry(file).or_else(|| {
                file.dynamic_entry(elf::DT_RELACOUNT)
                    .or_else(|| file.dynamic_entry(elf::DT_SYMENT))
                    .map(|it| it.0)
            })
        };
        let init = file.dynamic_entry(elf::DT_INIT);
        let init_value = init
            .map(|it| it.0)
            .or_else(spare)
            .context("its .dynamic has no room for a start-up hook")?;
        Ok(Self {
            original: init.map(|it| it.1),
            environment,
            init_value: Some(init_value),
        })
    }

    /// Points the hook at `routine`, in `entry` or in `patches`.
    pub(super) fn install(&self, routine: u64, entry: &mut u64, patches: &mut Vec<Patch>) {
        let Some(init_value) = self.init_value else {
            *entry = routine;
            return;
        };
        patches.retain(|patch| patch.place != init_value);
        patches.push(Patch::field(
            init_value - 8,
            EdgeKind::Pointer64,
            elf::DT_INIT.0 as u64,
        ));
        patches.push(Patch::field(init_value, EdgeKind::Pointer64, routine));
    }
}

/// The address of the value field of `.dynamic`'s terminating `DT_NULL`, if a second one follows to
/// take over.
fn spare_entry(file: &Elf) -> Option<u64> {
    let section = file.section_of_kind(elf::SHT_DYNAMIC)?;
    let terminator = section.address + 16 * file.dynamic_entries().count() as u64;
    (terminator + 32 <= section.range().end && file.read_u64(terminator + 16) == Some(0))
        .then_some(terminator + 8)
}

/// Fails if the file's OS ABI or one of its notes says that it is not for Linux.
fn refuse_other_systems(file: &Elf) -> Result<()> {
    // Each with its `EI_OSABI`. DragonFly has none, and is known only by its note.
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
