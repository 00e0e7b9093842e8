//! Warns of sections that are copied unchanged although they refer to code that moved.

use object::LittleEndian as LE;
use object::elf::{self, Rela64};

use crate::binary::unwind::sframe::{self, SframeTable};
use crate::binary::{Input, Section, SymbolFacts};
use crate::rewrite::plan::Plan;
use crate::rewrite::warning::Warning;

/// `is_unchanged` says whether a section that is not loaded is copied to the output as it is. The
/// format of such a section is unknown, so only relocations that `--emit-relocs` kept can show that
/// it holds addresses.
pub(crate) fn warnings(
    input: &Input,
    plan: &Plan,
    is_unchanged: impl Fn(&Section) -> bool,
) -> Vec<Warning> {
    let names_moved_code = |entry: &Rela64<LE>| {
        let symbol = input.symbols.symbols.get(entry.r_sym(LE, false) as usize);
        let symbol = symbol.filter(|it| it.section().is_some());
        let target = symbol.map(|it| it.value().wrapping_add_signed(entry.r_addend.get(LE)));
        let holder = target.and_then(|it| input.functions.containing(it));
        holder.is_some_and(|id| plan.fate(id).is_moved())
    };
    let sections = &input.file.sections;
    let kept = (sections.iter()).filter(|it| it.kind == elf::SHT_RELA && !it.is_loaded());
    let unloaded = kept.filter_map(|relocations| {
        let table = sections.get(relocations.info as usize)?;
        let entries = relocations.records::<Rela64<LE>>();
        (!table.name.starts_with(b".debug")
            && is_unchanged(table)
            && entries.iter().any(names_moved_code))
        .then_some(table)
    });
    // An `.sframe` that cannot be read is loaded, so it cannot be dropped. It stays true of the old
    // code, which is not reused in that case, but says nothing of the new.
    let is_unreadable = SframeTable::read(&input.file).is_some_and(|it| it.is_err());
    let stale = unloaded.chain(
        input
            .file
            .section(sframe::SECTION)
            .filter(|_| is_unreadable),
    );
    stale
        .map(|it| Warning::StaleSectionKept(it.name.into()))
        .collect()
}
