//! The counter file, version 1, as both its writer and its reader see it. `docs/instrumentation.md`
//! describes it.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use flate2::Compression;
use flate2::bufread::{DeflateDecoder, DeflateEncoder};

use crate::support::encoding::{Cursor, push_signed, push_unsigned};

pub(crate) const MAGIC: [u8; 8] = *b"RELACECF";
pub(crate) const VERSION: u64 = 1;

/// Offsets of the header's fields, all little-endian and 64 bits unless noted.
pub(crate) mod header {
    pub(crate) const VERSION: i32 = 8;
    /// 128 bits: a hash of the description.
    pub(crate) const IDENTITY: i32 = 16;
    pub(crate) const DESCRIPTION_END: i32 = 32;
    /// Where the target table starts. The counters follow it.
    pub(crate) const COUNTERS: i32 = 40;
    pub(crate) const TABLE_SIZE: i32 = 48;
    pub(crate) const FILE_SIZE: i32 = 56;
    pub(crate) const SIZE: i32 = 64;
}

/// The description is a list of chunks: one of these, a number, a size and a deflated payload.
pub(crate) mod chunk {
    /// The input's build id. The number is the address from which table keys count.
    pub(crate) const BINARY: u8 = 0;
    /// Functions, by address. The number is how many.
    pub(crate) const FUNCTIONS: u8 = 1;
    /// The flow graphs of some units. The number is how many counters they have.
    pub(crate) const UNITS: u8 = 2;
}

/// The node that stands for all that is not counted: callers, callees and unwinders.
pub(crate) const ELSEWHERE: u32 = 0;

/// What the count of an arc says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Meaning {
    /// Only that the code ran.
    Runs,
    /// A branch, fall-through or direct call. `to` is zero outside the binary.
    Transfer { from: u64, to: u64 },
    /// An indirect call or tail call, whose targets are in the table.
    Recorded { from: u64 },
    /// An indirect jump to one of the unit's groups of blocks.
    Dispatch { from: u64, group: u32 },
}

/// A stretch of straight-line code, or an edge between two blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FlowArc {
    pub(crate) tail: u32,
    pub(crate) head: u32,
    /// Whether it has the unit's next counter. Other arcs follow from the flow.
    pub(crate) is_counted: bool,
    /// The address of the block that it starts, if that block is reached by its address.
    pub(crate) entry: Option<u64>,
    /// Whether what nothing explains of that entry's count came from another binary.
    pub(crate) is_callable: bool,
    pub(crate) meaning: Meaning,
}

/// The flow graph of a unit.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct UnitFlow {
    pub(crate) arcs: Vec<FlowArc>,
    /// The addresses that each group of indirect jumps may lead to.
    pub(crate) groups: Vec<Vec<u64>>,
}

/// Numbers are stored as differences from the previous one of their kind.
#[derive(Default)]
struct Previous {
    node: u32,
    address: u64,
}

fn push_address(bytes: &mut Vec<u8>, previous: &mut u64, address: u64) {
    push_signed(
        bytes,
        address.wrapping_sub(std::mem::replace(previous, address)) as i64,
    );
}

fn read_address(cursor: &mut Cursor, previous: &mut u64) -> Result<u64> {
    *previous = previous.wrapping_add_signed(cursor.signed()?);
    Ok(*previous)
}

impl UnitFlow {
    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        let mut previous = Previous::default();
        push_unsigned(bytes, self.arcs.len() as u64);
        for arc in &self.arcs {
            let kind = match arc.meaning {
                Meaning::Runs => 0,
                Meaning::Transfer { to: 0, .. } => 1,
                Meaning::Transfer { .. } => 2,
                Meaning::Recorded { .. } => 3,
                Meaning::Dispatch { .. } => 4,
            };
            let flags = [
                arc.is_counted,
                arc.entry.is_some(),
                arc.is_callable,
                arc.tail != ELSEWHERE,
                arc.head != ELSEWHERE,
            ];
            bytes.push(
                (3..)
                    .zip(flags)
                    .fold(kind, |byte, (bit, flag)| byte | u8::from(flag) << bit),
            );
            for node in [arc.tail, arc.head]
                .into_iter()
                .filter(|&node| node != ELSEWHERE)
            {
                push_signed(
                    bytes,
                    i64::from(node) - i64::from(std::mem::replace(&mut previous.node, node)),
                );
            }
            arc.entry
                .into_iter()
                .for_each(|entry| push_address(bytes, &mut previous.address, entry));
            if let Meaning::Transfer { from, .. }
            | Meaning::Recorded { from }
            | Meaning::Dispatch { from, .. } = arc.meaning
            {
                push_address(bytes, &mut previous.address, from);
            }
            match arc.meaning {
                Meaning::Transfer { from, to: to @ 1.. } => {
                    push_signed(bytes, to.wrapping_sub(from) as i64)
                }
                Meaning::Dispatch { group, .. } => push_unsigned(bytes, group.into()),
                _ => {}
            }
        }
        push_unsigned(bytes, self.groups.len() as u64);
        for group in &self.groups {
            push_unsigned(bytes, group.len() as u64);
            group
                .iter()
                .for_each(|&target| push_address(bytes, &mut previous.address, target));
        }
    }

    /// Replaces the flow with the next one. Its nodes are below `2 * arcs.len() + 1`.
    pub(crate) fn decode(&mut self, cursor: &mut Cursor) -> Result<()> {
        let mut previous = Previous::default();
        self.arcs.clear();
        self.groups.clear();
        let count = cursor.unsigned()?;
        for _ in 0..count {
            let byte = cursor.byte()?;
            let [is_counted, has_entry, is_callable, has_tail, has_head] =
                [3, 4, 5, 6, 7].map(|bit| byte >> bit & 1 != 0);
            let mut node = |is_present: bool| -> Result<u32> {
                if !is_present {
                    return Ok(ELSEWHERE);
                }
                let node = i64::from(previous.node)
                    .checked_add(cursor.signed()?)
                    .and_then(|it| u32::try_from(it).ok());
                previous.node = node
                    .filter(|&it| u64::from(it) <= count.saturating_mul(2))
                    .context("an arc names no node")?;
                Ok(previous.node)
            };
            let (tail, head) = (node(has_tail)?, node(has_head)?);
            let entry = has_entry
                .then(|| read_address(cursor, &mut previous.address))
                .transpose()?;
            let from = if byte & 7 == 0 {
                0
            } else {
                read_address(cursor, &mut previous.address)?
            };
            let meaning = match byte & 7 {
                0 => Meaning::Runs,
                1 => Meaning::Transfer { from, to: 0 },
                2 => Meaning::Transfer {
                    from,
                    to: from.wrapping_add_signed(cursor.signed()?),
                },
                3 => Meaning::Recorded { from },
                4 => Meaning::Dispatch {
                    from,
                    group: cursor.unsigned()?.try_into()?,
                },
                _ => bail!("an arc is of an unknown kind"),
            };
            self.arcs.push(FlowArc {
                tail,
                head,
                is_counted,
                entry,
                is_callable,
                meaning,
            });
        }
        for _ in 0..cursor.unsigned()? {
            let targets =
                (0..cursor.unsigned()?).map(|_| read_address(cursor, &mut previous.address));
            self.groups.push(targets.collect::<Result<_>>()?);
        }
        let names_a_group = |arc: &FlowArc| match arc.meaning {
            Meaning::Dispatch { group, .. } => (group as usize) < self.groups.len(),
            _ => true,
        };
        ensure!(self.arcs.iter().all(names_a_group), "a jump names no group");
        Ok(())
    }
}

/// A function of the input.
pub(crate) struct FunctionRecord<'a> {
    pub(crate) address: u64,
    pub(crate) size: u64,
    /// What pointers to it hold in the instrumented file.
    pub(crate) pointer: u64,
    /// The name that profiles use, and the function's offset from that symbol.
    pub(crate) name: &'a [u8],
    pub(crate) offset: u64,
}

impl<'a> FunctionRecord<'a> {
    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        for number in [
            self.address,
            self.size,
            self.pointer,
            self.offset,
            self.name.len() as u64,
        ] {
            push_unsigned(bytes, number);
        }
        bytes.extend_from_slice(self.name);
    }

    pub(crate) fn decode(cursor: &mut Cursor<'a>) -> Result<Self> {
        let (address, size, pointer, offset) = (
            cursor.unsigned()?,
            cursor.unsigned()?,
            cursor.unsigned()?,
            cursor.unsigned()?,
        );
        let length = cursor.unsigned()?;
        Ok(Self {
            address,
            size,
            pointer,
            offset,
            name: cursor.take(length)?.rest(),
        })
    }
}

pub(crate) fn encode_chunk(kind: u8, number: u64, payload: &[u8]) -> Vec<u8> {
    let mut deflated = Vec::new();
    let read = DeflateEncoder::new(payload, Compression::fast()).read_to_end(&mut deflated);
    read.expect("memory can be read");
    let mut bytes = vec![kind];
    push_unsigned(&mut bytes, number);
    push_unsigned(&mut bytes, deflated.len() as u64);
    bytes.extend(deflated);
    bytes
}

#[derive(Clone, Copy)]
pub(crate) struct Chunk<'a> {
    pub(crate) kind: u8,
    pub(crate) number: u64,
    deflated: &'a [u8],
}

impl<'a> Chunk<'a> {
    pub(crate) fn decode(cursor: &mut Cursor<'a>) -> Result<Self> {
        let (kind, number, size) = (cursor.byte()?, cursor.unsigned()?, cursor.unsigned()?);
        Ok(Self {
            kind,
            number,
            deflated: cursor.take(size)?.rest(),
        })
    }

    pub(crate) fn payload(&self) -> Result<Vec<u8>> {
        const PAYLOAD_LIMIT: u64 = 256 << 20;
        let (mut payload, mut decoder) = (
            Vec::new(),
            DeflateDecoder::new(self.deflated).take(PAYLOAD_LIMIT),
        );
        decoder
            .read_to_end(&mut payload)
            .context("a chunk does not inflate")?;
        ensure!(decoder.limit() > 0, "a chunk is too large");
        Ok(payload)
    }
}
