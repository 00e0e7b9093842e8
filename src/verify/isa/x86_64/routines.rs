//! Recognises the routines that Relace adds to an output.
//!
//! The recorder runs at every indirect call of an instrumented program, so it has to be harmless.
//! It is short and never changes, so the checker holds a copy that a reader can audit, and accepts
//! nothing else. Start-up routines run once, before the program, and only their shape is checked.

use std::ops::Range;

use crate::verify::read::signed;

/// `??` stands for any byte. `=` and `+` stand for a `lock` prefix, and for the distance of a jump
/// that passes over it: the prefix is there only if counting is atomic. Before a distance, `-` is
/// the same for a jump backwards.
pub(super) const RECORDER: &[(&str, &str)] = &[
    ("48 8d 64 24 d8", "lea -40(%rsp), %rsp"),
    (
        "48 89 04 24 48 89 4c 24 08 48 89 54 24 10",
        "save rax, rcx and rdx",
    ),
    ("9f 0f 90 c0 89 44 24 18", "save the flags: lahf; seto %al"),
    ("48 8b 4c 24 38", "rcx = the target"),
    (
        "48 8d 05 ?? ?? ?? ?? 48 39 c1 73 +47",
        "leave if it lies past the code",
    ),
    ("48 8d 05 ?? ?? ?? ?? 48 29 c1 72 +3b", "or before it"),
    ("8b 44 24 30 48 c1 e0 20 48 09 c1", "rcx |= the site << 32"),
    (
        "48 ba 15 7c 4a 7f b9 79 37 9e 48 0f af d1",
        "rdx = a hash of rcx",
    ),
    ("48 c1 ea ?? 48 c1 e2 04", "rdx = rdx >> SHIFT << 4"),
    ("48 8d 05 ?? ?? ?? ?? 48 01 c2", "rdx += TABLE"),
    ("88 54 24 20", "note where the search starts"),
    (
        "48 8b 02 48 39 c8 75 +1f",
        "probe: unless the slot holds rcx, go to claim",
    ),
    ("= 48 ff 42 08", "incq 8(%rdx)"),
    (
        "8b 44 24 18 04 7f 9e",
        "leave: restore the flags: add $127, %al; sahf",
    ),
    (
        "48 8b 04 24 48 8b 4c 24 08 48 8b 54 24 10",
        "restore rax, rcx and rdx",
    ),
    ("48 8d 64 24 28 c3", "lea 40(%rsp), %rsp; ret"),
    (
        "48 85 c0 75 07 f0 48 0f b1 0a eb -cd",
        "claim: if the slot is free, take it and probe",
    ),
    (
        "80 c2 10 3a 54 24 20 75 -c4",
        "add $16, %dl; probe unless the search is complete",
    ),
    ("eb ce", "leave"),
];
const SHIFT_OFFSET: usize = 84;
const TABLE_FIELD: Range<usize> = 92..96;

pub(super) fn recorder(bytes: &[u8], address: u64) -> Option<Range<u64>> {
    [0, 1].into_iter().find_map(|lock: u8| {
        let words = RECORDER.iter().flat_map(|line| line.0.split(' '));
        for (at, word) in words.filter(|&it| it != "=" || lock == 1).enumerate() {
            let number = |digits| u8::from_str_radix(digits, 16).ok();
            let expected = match word.split_at(1) {
                ("?", _) => *bytes.get(at)?,
                ("=", _) => 0xf0,
                ("+", digits) => number(digits)? + lock,
                ("-", digits) => number(digits)? - lock,
                _ => number(word)?,
            };
            (bytes.get(at) == Some(&expected)).then_some(())?;
        }
        Some(())
    })?;
    // The search changes only the low byte of a slot's address, so it stays in an aligned table.
    let table = address
        .checked_add(TABLE_FIELD.end as u64)?
        .wrapping_add(signed(&bytes[TABLE_FIELD]));
    let slot_bits = 64u32.checked_sub(bytes[SHIFT_OFFSET].into())?;
    let is_sound = (4..32).contains(&slot_bits) && table.is_multiple_of(256);
    is_sound.then(|| table..table.saturating_add(16 << slot_bits))
}

/// `endbr64`, and pushes of all general registers but rsp.
const SAVE: &[u8] = b"\xf3\x0f\x1e\xfaPQRSUVWAPAQARASATAUAVAW";
/// Pops of the same registers, in the opposite order.
const RESTORE: &[u8] = b"A_A^A]A\\A[AZAYAX_^][ZYX";

pub(super) fn start_up_exit(bytes: &[u8]) -> Option<usize> {
    bytes.starts_with(SAVE).then_some(())?;
    Some(memchr::memmem::find(bytes, RESTORE)? + RESTORE.len())
}
