//! Wraps bytes in the xz format, which `.gnu_debugdata` must have, without compressing them.

use crate::support::encoding::push_unsigned;

/// The stream's flags, which say that its check is a CRC-32.
const FLAGS: [u8; 2] = [0, 1];
/// The header of the block: its own size, no optional fields, and one filter, LZMA2 with the
/// smallest dictionary.
const BLOCK_HEADER: [u8; 8] = [2, 0, 0x21, 1, 0, 0, 0, 0];
/// The most that an uncompressed chunk of LZMA2 can hold.
const LARGEST_CHUNK: usize = 1 << 16;

/// The CRC-32 of `bytes`, which `.gnu_debuglink` uses too.
pub(super) fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mut sum = flate2::Crc::new();
    sum.update(bytes);
    sum.sum().to_le_bytes()
}

fn padded(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// An xz stream of one block, which holds `content` in uncompressed chunks.
pub(super) fn store(content: &[u8]) -> Vec<u8> {
    let mut block = [&BLOCK_HEADER[..], &checksum(&BLOCK_HEADER)].concat();
    for (number, chunk) in content.chunks(LARGEST_CHUNK).enumerate() {
        // Both control bytes mean an uncompressed chunk. The first also resets the dictionary.
        block.push(if number == 0 { 1 } else { 2 });
        block.extend(((chunk.len() - 1) as u16).to_be_bytes());
        block.extend(chunk);
    }
    block.push(0);

    // The index has its marker, a count of one block, and that block's stored and original sizes.
    let (check, mut index) = (checksum(content), vec![0, 1]);
    push_unsigned(&mut index, (block.len() + check.len()) as u64);
    push_unsigned(&mut index, content.len() as u64);
    let index = padded(index);
    let footer = [&(index.len() as u32 / 4).to_le_bytes()[..], &FLAGS].concat();
    [
        &b"\xfd7zXZ\0"[..],
        &FLAGS,
        &checksum(&FLAGS),
        &padded(block),
        &check,
        &index,
        &checksum(&index),
        &checksum(&footer),
        &footer,
        b"YZ",
    ]
    .concat()
}
