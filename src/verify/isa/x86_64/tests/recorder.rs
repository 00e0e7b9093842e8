//! Runs the checker's copy of the recorder on the real CPU, to show that it is harmless.

use fastrand::Rng;

use super::super::routines::{RECORDER, recorder};
use super::assert_enough;
use super::host::{HostCpu, HostState, SCRATCH};
use super::samples::{CODE, number};

/// The addresses whose calls the recorder counts.
const COUNTED: std::ops::Range<u64> = 0x1000_0000..0x1000_1000;

/// Fills in the template. Also returns the offsets of the bytes that it leaves open.
fn assemble(is_atomic: bool, table: u64, shift: u8) -> (Vec<u8>, Vec<usize>) {
    let (mut bytes, mut open, lock) = (Vec::new(), Vec::new(), u8::from(is_atomic));
    for word in RECORDER.iter().flat_map(|line| line.0.split(' ')) {
        let byte = || u8::from_str_radix(&word[word.len() - 2..], 16).unwrap();
        match &word[..1] {
            "?" => {
                open.push(bytes.len());
                bytes.push(shift);
            }
            "=" => bytes.extend(is_atomic.then_some(0xf0)),
            "+" => bytes.push(byte() + lock),
            "-" => bytes.push(byte() - lock),
            _ => bytes.push(byte()),
        }
    }
    for (at, target) in [
        (open[0], COUNTED.end),
        (open[4], COUNTED.start),
        (open[9], table),
    ] {
        let distance = target.wrapping_sub(CODE + at as u64 + 4) as u32;
        bytes[at..][..4].copy_from_slice(&distance.to_le_bytes());
    }
    (bytes, open)
}

#[test]
fn recorder_changes_only_its_table_and_its_frame() {
    let Some(mut host) = HostCpu::start() else {
        return;
    };
    let rng = &mut Rng::with_seed(7);
    let (mut claimed, mut found, mut full, mut outside) = (0, 0, 0, 0);
    for _ in 0..400 {
        let (table, slot_bits) = (SCRATCH + 256 * rng.u64(1..4), rng.u8(4..8));
        let (code, _) = assemble(rng.bool(), table, 64 - slot_bits);
        let range = recorder(&code, CODE).unwrap();
        assert_eq!(range, table..table + (16 << slot_bits));
        let size = 16 << slot_bits;

        let (mut before, top) = (HostState::random(rng), SCRATCH + 3584 + 8 * rng.u64(..32));
        let free_in_sixteen = [0, 1, 16][rng.usize(..3)];
        for slot in range.step_by(16) {
            let is_free = rng.u8(..16) < free_in_sixteen;
            before.store(slot, if is_free { 0 } else { rng.u64(1..) }, 8);
        }
        let edges = [COUNTED.start - 1, COUNTED.start, COUNTED.end, number(rng)];
        let target = (edges.get(rng.usize(..10)).copied()).unwrap_or_else(|| rng.u64(COUNTED));
        let returns_to = rng.u64(COUNTED);
        before.registers[4] = top;
        for (offset, value) in [(0, returns_to), (8, number(rng)), (16, target)] {
            before.store(top + offset, value, 8);
        }
        // The second call finds the slot that the first one claimed.
        for is_repeat in [false, true] {
            let mut after = host.run(&code, 1000, &before).expect("a fault");
            let mut expected = before.clone();
            (expected.rip, expected.registers[4]) = (returns_to, top + 8);
            let has_counted = after.bytes_at(table, size) != before.bytes_at(table, size);
            for (start, size) in [(table, size), (top - 40, 40)] {
                let written = after.bytes_at(start, size).unwrap();
                expected
                    .bytes_at(start, size)
                    .unwrap()
                    .copy_from_slice(written);
            }
            assert!(after == expected, "{code:02x?}");
            *match (COUNTED.contains(&target), has_counted) {
                (true, true) if is_repeat => &mut found,
                (true, true) => &mut claimed,
                (true, false) => &mut full,
                (false, false) => &mut outside,
                (false, true) => panic!("counted {target:#x}"),
            } += 1;
            before.memory = after.memory;
        }
    }
    assert_enough("claimed slots", claimed, 100);
    assert_enough("slots found again", found, 100);
    assert_enough("full buckets", full, 100);
    assert_enough("targets outside the code", outside, 100);
}

#[test]
fn anything_but_the_recorder_is_refused() {
    for is_atomic in [false, true] {
        let (code, open) = assemble(is_atomic, SCRATCH, 56);
        for at in 0..code.len() {
            assert_eq!(recorder(&code[..at], CODE), None);
            let mut changed = code.clone();
            changed[at] ^= 1 << (at % 8);
            assert!(open.contains(&at) || recorder(&changed, CODE).is_none());
        }
        assert_eq!(recorder(&code, CODE + 16), None, "a misaligned table");
        assert_eq!(recorder(&code, u64::MAX), None);
    }
    for shift in 0..=255 {
        let range = recorder(&assemble(false, SCRATCH, shift).0, CODE);
        assert_eq!(range.is_some(), (33..=60).contains(&shift), "{shift}");
    }
}
