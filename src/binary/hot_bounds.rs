//! Finds where a program uses `__hot_start` and `__hot_end`, so that `-hot-text` can give those
//! uses the bounds of the new hot code.
//!
//! Such a program declares the two symbols weak, or defines them as placeholders, and maps what
//! lies between them onto huge pages. Their values in the input are zero or arbitrary, so a use
//! cannot be recognised by its value. It is found by the symbol that its relocation names, among
//! the dynamic relocations and those that `--emit-relocs` kept.

use anyhow::{Result, bail};
use hashbrown::HashMap;
use object::LittleEndian as LE;
use object::elf::{self, Rela64};

use super::{Input, Section, Symbol, SymbolFacts, SymbolTable};
use crate::isa::{FieldUse, RelocationKind};

/// The names of the two symbols.
pub(crate) const HOT_BOUNDS: [&[u8]; 2] = [b"__hot_start", b"__hot_end"];

/// A field that holds one of the bounds, plus an addend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BoundUse {
    /// The address of the field in the input.
    pub(crate) place: u64,
    pub(crate) field: BoundField,
    /// An index into [`HOT_BOUNDS`].
    pub(crate) bound: usize,
    pub(crate) addend: i64,
}

/// How a use stores the address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BoundField {
    Absolute32,
    Absolute64,
    /// 32 bits, counted from the field.
    Relative,
    /// The field is an entry of the dynamic relocations, which is to be replaced as a whole.
    Relocation,
}

struct BoundUseFinder<'a> {
    input: &'a Input<'a>,
    /// The address of each dynamic relocation entry, by the place that it fills.
    dynamic_relocations: HashMap<u64, u64>,
    uses: Vec<BoundUse>,
}

/// Returns every use, sorted by place. It is an error if any cannot be changed, as the program
/// might then get one bound of the old code and one of the new.
pub(crate) fn hot_bound_uses(input: &Input) -> Result<Vec<BoundUse>> {
    let mut finder = BoundUseFinder {
        input,
        dynamic_relocations: HashMap::new(),
        uses: Vec::new(),
    };
    let (bounds, dynamic_bounds) = (bounds_in(&input.symbols), bounds_in(&input.dynamic_symbols));
    if bounds.is_empty() && dynamic_bounds.is_empty() {
        return Ok(Vec::new());
    }
    let sections = &input.file.sections;
    for table in sections
        .iter()
        .filter(|it| it.kind == elf::SHT_RELA && it.is_loaded())
    {
        let addresses = (table.address..).step_by(size_of::<Rela64<LE>>());
        for (address, entry) in addresses.zip(table.records::<Rela64<LE>>()) {
            finder
                .dynamic_relocations
                .insert(entry.r_offset.get(LE), address);
            let is_address = [RelocationKind::Absolute64, RelocationKind::GlobalData]
                .contains(&input.file.relocation_kind(entry));
            if let Some(&(bound, _)) = dynamic_bounds
                .get(&entry.r_sym(LE, false))
                .filter(|_| is_address)
            {
                finder.add(
                    address,
                    BoundField::Relocation,
                    bound,
                    entry.r_addend.get(LE),
                );
            }
        }
    }
    let mut has_code_relocations = false;
    for table in sections.iter().filter(|it| !it.is_loaded()) {
        let Some(section) = (sections.get(table.info as usize))
            .filter(|it| it.is_loaded() && it.name != b".eh_frame")
        else {
            continue;
        };
        let Some(entries) = table.relocations() else {
            continue;
        };
        has_code_relocations |= section.is_executable();
        for entry in entries.iter() {
            if let Some(&(bound, symbol)) = bounds.get(&entry.r_sym(LE, false)) {
                finder.read_kept_relocation(section, entry, bound, symbol)?;
            }
        }
    }
    if !has_code_relocations {
        bail!("their uses show only in a file that is linked with --emit-relocs");
    }
    finder.uses.sort_unstable();
    finder.uses.dedup_by_key(|it| it.place);
    Ok(finder.uses)
}

/// Maps the index of each symbol that is a bound to its index in [`HOT_BOUNDS`] and the symbol.
fn bounds_in<'a>(table: &SymbolTable<'a>) -> HashMap<u32, (usize, &'a Symbol)> {
    let bound = |symbol| HOT_BOUNDS.iter().position(|&it| it == table.name(symbol));
    let symbols = (0..).zip(table.symbols);
    (symbols.filter_map(|(index, symbol)| Some((index, (bound(symbol)?, symbol))))).collect()
}

impl BoundUseFinder<'_> {
    fn add(&mut self, place: u64, field: BoundField, bound: usize, addend: i64) {
        self.uses.push(BoundUse {
            place,
            field,
            bound,
            addend,
        });
    }

    /// Records the use that a relocation from `--emit-relocs` shows. It applies to `section`, and
    /// names `symbol`, which is the bound with the index `bound`.
    fn read_kept_relocation(
        &mut self,
        section: &Section,
        entry: &Rela64<LE>,
        bound: usize,
        symbol: &Symbol,
    ) -> Result<()> {
        let file = &self.input.file;
        let (place, addend) = (entry.r_offset.get(LE), entry.r_addend.get(LE));
        let Some(&[first, second, a, b, c, d]) =
            file.bytes_from(place.wrapping_sub(2)).first_chunk()
        else {
            return Ok(());
        };
        let usage = file
            .isa
            .decoder
            .field_use(&[first, second])
            .filter(|_| section.is_executable());
        let stored = i64::from(i32::from_le_bytes([a, b, c, d]));
        // What the field refers to now, if it is PC-relative.
        let named = place.wrapping_add_signed(stored.wrapping_sub(addend));
        let is_fixed = !file.is_position_independent();
        let kind = file.relocation_kind(entry);
        let is_through_got = kind == RelocationKind::GotSlotDistance32;
        match kind {
            // A placeholder may be a function. A call to it still goes there.
            RelocationKind::PltDistance32 => {}
            RelocationKind::Distance32 if usage == Some(FieldUse::Branch) => {}
            RelocationKind::Distance32 => self.add(place, BoundField::Relative, bound, addend),
            RelocationKind::Absolute32 | RelocationKind::Absolute32Signed if is_fixed => {
                self.add(place, BoundField::Absolute32, bound, addend);
            }
            RelocationKind::Absolute64 if self.add_pointer(place, bound, addend, symbol) => {}
            // The linker may have put the address itself in place of the load from the GOT.
            _ if is_through_got && usage.is_none() && is_fixed => {
                self.add(place, BoundField::Absolute32, bound, 0);
            }
            _ if is_through_got && usage == Some(FieldUse::Operand) && named == symbol.value() => {
                self.add(place, BoundField::Relative, bound, addend);
            }
            _ if is_through_got
                && usage == Some(FieldUse::Operand)
                && self.add_pointer(named, bound, 0, symbol) => {}
            _ => bail!(
                "the use of {} at {place:#x} cannot be changed",
                HOT_BOUNDS[bound].escape_ascii()
            ),
        }
        Ok(())
    }

    /// Records the use that the 64-bit pointer at `place` makes. Returns false if the pointer
    /// cannot be given an address in the file, because nothing would add the load address to it.
    fn add_pointer(&mut self, place: u64, bound: usize, addend: i64, symbol: &Symbol) -> bool {
        if let Some(&relocation) = self.dynamic_relocations.get(&place) {
            self.add(relocation, BoundField::Relocation, bound, addend);
            return true;
        }
        // If the symbol is defined in a section, a packed relative relocation (RELR) adds the load
        // address to what is stored.
        let is_possible = !self.input.file.is_position_independent() || symbol.section().is_some();
        if is_possible {
            self.add(place, BoundField::Absolute64, bound, addend);
        }
        is_possible
    }
}
