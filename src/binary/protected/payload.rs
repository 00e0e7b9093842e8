//! Guesses whether a program finds its *payload*, the bytes that are appended after the ELF file
//! proper, by their offset in the file.
//!
//! A rewrite makes the ELF part longer and keeps the payload at the end. That suits a payload that
//! is found by its length or by a marker, and breaks one that is found by its offset. Such an
//! offset has to be stored somewhere: nearly always in a trailer, as in SBCL's executables, or else
//! in the program. The formats are too many to know, so this looks for the number itself, in binary
//! and as text.

use memchr::memmem;
use object::elf::SHT_PROGBITS;

use crate::binary::{Elf, Section};

/// A trailer or header lies within this many bytes of the payload's ends.
const RECORD_SIZE: usize = 1024;
/// This many bytes at the end are searched for the payload's length, when an offset there seems to
/// lead to an index.
const TRAILER_SIZE: usize = 64;
/// A payload's own header, and a trailer that its length leaves out, are at most this long.
const SLACK: u64 = 64;

/// Whether the file has a payload, and something that looks like a file offset into it.
pub(super) fn is_found_by_offset(file: &Elf) -> bool {
    let payload = file.payload();
    let Some(padding) = payload.iter().position(|&byte| byte != 0) else {
        return false;
    };
    let (size, length) = (file.bytes.len() as u64, payload.len() as u64);
    let start = size - length;
    let last = |count: usize| &payload[payload.len().saturating_sub(count)..];
    let is_length = |number: u64| number.abs_diff(length) <= SLACK + padding as u64;
    // The payload may start after padding to a page, and may itself start with zeros.
    let is_start = |number: u64| {
        (start..=start + padding as u64 + SLACK).contains(&number) && !is_length(number)
    };
    let records = [
        &payload[padding..payload.len().min(padding + RECORD_SIZE)],
        last(RECORD_SIZE),
    ];
    let has_start = records.iter().any(|record| {
        let binary = record
            .array_windows()
            .flat_map(|&it| [u32::from_le_bytes(it), u32::from_be_bytes(it)]);
        let digits = record.split(|byte| !byte.is_ascii_digit());
        let number = |radix| move |it| u64::from_str_radix(str::from_utf8(it).ok()?, radix).ok();
        let decimal = digits.filter_map(number(10));
        // Letters of the payload may touch a field of eight or sixteen hexadecimal digits.
        let hexadecimal = record
            .windows(8)
            .chain(record.split(|byte| !byte.is_ascii_hexdigit()))
            .filter_map(number(16));
        binary
            .map(u64::from)
            .chain(decimal)
            .chain(hexadecimal)
            .any(is_start)
    });
    // A 64-bit word at the very end that leads into the payload is taken for the file offset of an
    // index. But if the payload's length stands near it, or the payload is long enough, the word
    // more likely counts from the payload's own start.
    let wide = || {
        last(TRAILER_SIZE)
            .array_windows()
            .map(|&it| u64::from_le_bytes(it))
    };
    let is_last_word = |back: usize| {
        let word = payload
            .len()
            .checked_sub(back)
            .and_then(|it| payload[it..].first_chunk());
        word.is_some_and(|&it| (start..size).contains(&u64::from_le_bytes(it)))
    };
    let has_index =
        (is_last_word(8) || is_last_word(16)) && !wide().any(is_length) && length < start;
    has_start || has_index || is_adjusted_zip(last(RECORD_SIZE), size) || program_holds(file, start)
}

/// Whether `trailer` ends a zip archive whose offsets count from the start of the whole file, as
/// after `zip -A`.
fn is_adjusted_zip(trailer: &[u8], file_size: u64) -> bool {
    memmem::rfind(trailer, b"PK\x05\x06").is_some_and(|at| {
        let field = |offset| {
            trailer
                .get(at + offset..)?
                .first_chunk()
                .map(|&it| u64::from(u32::from_le_bytes(it)))
        };
        // The central directory, of this size and at this offset, ends where the record starts.
        let end = field(12).zip(field(16)).map(|(size, offset)| size + offset);
        end == Some(file_size - (trailer.len() - at) as u64)
    })
}

/// Whether `offset` appears as an immediate or as an aligned word of the program, as it would if a
/// packer or a second build had put it there.
fn program_holds(file: &Elf, offset: u64) -> bool {
    let Ok(offset) = u32::try_from(offset).map(u32::to_le_bytes) else {
        return false;
    };
    // In the tables of the loader and the unwinder, such a number is an address or a size.
    let is_program_content = |it: &&Section| {
        it.is_loaded() && it.kind == SHT_PROGBITS && !it.name.starts_with(b".eh_frame")
    };
    file.sections
        .iter()
        .filter(is_program_content)
        .any(|section| {
            memmem::find_iter(section.data, &offset).any(|at| match section.is_executable() {
                true => file.isa.decoder.may_precede_immediate(&section.data[..at]),
                false => (section.address + at as u64).is_multiple_of(4),
            })
        })
}
