//! Updates the tables that find a unit by address: `.debug_aranges`, and the address area of
//! `.gdb_index`.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::Reader as _;
use rayon::prelude::*;

use super::bytes::{
    ADDRESS_SIZE, DwarfRecord, FieldSlot, push_address, reader, records, set_length,
};
use super::code_map::{CodeMap, RangeListOwner};

/// The output ranges for one unit's `ranges`. A range without moved code stays exactly as it is,
/// because these tables also list data and discarded code.
fn translate(mut ranges: Vec<Range<u64>>, code_map: &CodeMap) -> Vec<Range<u64>> {
    let moved: Vec<_> = ranges.extract_if(.., |it| code_map.has_moved(it)).collect();
    let mut outputs = Vec::new();
    code_map.ranges(&moved, RangeListOwner::Unit, &mut outputs);
    ranges.extend(outputs);
    ranges
}

/// Returns the new `.debug_aranges`.
pub(super) fn update_aranges(section: &[u8], code_map: &CodeMap) -> Result<Vec<u8>> {
    let sets = records(section)?;
    let sets = sets.par_iter().map(|set| update_address_set(set, code_map));
    Ok(sets
        .collect::<Vec<_>>()
        .into_iter()
        .collect::<Result<Vec<_>>>()?
        .concat())
}

/// Rewrites the set of one unit: a header, padding, and pairs of address and length that end with a
/// pair of zeros.
fn update_address_set(set: &DwarfRecord, code_map: &CodeMap) -> Result<Vec<u8>> {
    let mut content = set.content();
    // The version, and the unit's offset.
    content.skip(2 + usize::from(set.format.word_size()))?;
    ensure!(
        // This also checks that the next byte, the size of a segment selector, is zero.
        content.read_u16()? == ADDRESS_SIZE as u16,
        "its addresses are not of 64 bits"
    );
    let head = (set.bytes.len() - content.len()).next_multiple_of(2 * ADDRESS_SIZE);
    let (head, pairs) = set
        .bytes
        .split_at_checked(head)
        .context("it is truncated")?;
    let mut pairs = reader(pairs);
    let mut ranges = Vec::new();
    while !pairs.is_empty() {
        let (start, size) = (pairs.read_u64()?, pairs.read_u64()?);
        ranges.push(start..start.saturating_add(size));
    }
    ranges.retain(|range| *range != (0..0));
    let mut bytes = head.to_vec();
    for range in translate(ranges, code_map).into_iter().chain(Some(0..0)) {
        push_address(&mut bytes, range.start);
        push_address(&mut bytes, range.end - range.start);
    }
    set_length(&mut bytes, set.format)?;
    Ok(bytes)
}

/// Returns the new `.gdb_index`. Each entry of its address area is a start, an end and the index of
/// a unit.
pub(super) fn update_gdb_index(section: &[u8], code_map: &CodeMap) -> Result<Vec<u8>> {
    // The header is the version and then the offset of each area. The address area is the third.
    let field = |index: usize| FieldSlot::new(4 * index, 4u8);
    let fields = match field(0).get(section)? {
        5..=8 => 6,
        9 => 7,
        version => anyhow::bail!("its version {version} is unknown"),
    };
    let (start, end) = (
        field(3).get(section)? as usize,
        field(4).get(section)? as usize,
    );
    let mut area = reader(section.get(start..end).context("it is truncated")?);
    let mut entries = Vec::new();
    while !area.is_empty() {
        entries.push((area.read_u64()?..area.read_u64()?, area.read_u32()?));
    }
    let mut bytes = section[..start].to_vec();
    for entries in entries.chunk_by(|a, b| a.1 == b.1) {
        for range in translate(entries.iter().map(|it| it.0.clone()).collect(), code_map) {
            push_address(&mut bytes, range.start);
            push_address(&mut bytes, range.end);
            bytes.extend(entries[0].1.to_le_bytes());
        }
    }
    let new_end = bytes.len() as u64;
    bytes.extend(&section[end..]);
    for slot in (4..fields).map(field) {
        let distance = slot.get(section)?.checked_sub(end as u64);
        slot.set(
            &mut bytes,
            new_end + distance.context("its areas are out of order")?,
        )?;
    }
    Ok(bytes)
}
