//! Names the stubs of the procedure linkage table, which have no symbols, for profiles.

use std::ops::Range;

use hashbrown::HashMap;
use object::LittleEndian as LE;
use object::elf::{self, Rela64};

use crate::binary::{Input, Section};
use crate::isa::RelocationKind;

/// Stubs take 8 or 16 bytes, and not every linker says which in the section's header.
const STUB_SIZES: [u64; 2] = [8, 16];

#[derive(Default)]
pub(crate) struct Plt {
    sections: Vec<Range<u64>>,
    /// The stubs that lead to a symbol, by address, each with its profile name.
    stubs: Vec<(Range<u64>, Vec<u8>)>,
}

impl Plt {
    /// Follows the symbol's name in that of its stub.
    pub(super) const SUFFIX: &[u8] = b"@PLT";

    pub(crate) fn read(input: &Input) -> Self {
        let (file, symbols) = (&input.file, &input.dynamic_symbols);
        let loaded = || file.sections.iter().filter(|it| it.is_loaded());
        let relocations = loaded().filter(|it| it.kind == elf::SHT_RELA);
        let name_of_slot: HashMap<u64, &[u8]> = relocations
            .flat_map(Section::records::<Rela64<LE>>)
            .filter(|it| {
                matches!(
                    input.file.relocation_kind(it),
                    RelocationKind::JumpSlot | RelocationKind::GlobalData
                )
            })
            .filter_map(|it| {
                let symbol = symbols.symbols.get(it.r_sym(LE, false) as usize)?;
                Some((it.r_offset.get(LE), symbols.name(symbol)))
            })
            .collect();
        let mut plt = Self::default();
        for section in loaded().filter(|it| it.is_plt()) {
            plt.sections.push(section.range());
            let starts = (0..section.data.len()).step_by(STUB_SIZES[0] as usize);
            for offset in starts {
                let start = section.address + offset as u64;
                let slot = input
                    .isa
                    .decoder
                    .slot_of_stub(&section.data[offset..], start);
                if let Some(name) = slot.and_then(|slot| name_of_slot.get(&slot)) {
                    let end = section.range().end.min(start + STUB_SIZES[1]);
                    plt.stubs.push((start..end, [name, Self::SUFFIX].concat()));
                }
            }
        }
        plt.stubs.sort_by_key(|stub| stub.0.start);
        plt
    }

    pub(crate) fn contains(&self, address: u64) -> bool {
        self.sections.iter().any(|it| it.contains(&address))
    }

    /// The name of the stub that holds `address`, and the offset in it. The code that all stubs
    /// share has none.
    pub(super) fn stub_at(&self, address: u64) -> Option<(&[u8], u64)> {
        let started = self.stubs.partition_point(|stub| stub.0.start <= address);
        let (range, name) = self.stubs[..started].last()?;
        (address < range.end).then(|| (&name[..], address - range.start))
    }
}
