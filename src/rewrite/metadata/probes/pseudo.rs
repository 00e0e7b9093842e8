//! Rewrites `.pseudo_probe`, by which llvm-profgen maps samples back to the compiler's basic
//! blocks.
//!
//! The section holds a tree for each function, whose children are the calls that were inlined into
//! it:
//!
//! ```text
//! node    GUID, count of probes, count of children, the probes, (index of the call, node)...
//! probe   index, flags, address or delta from the previous probe, optional discriminator
//! ```
//!
//! A GUID is a hash of a function's name. Current compilers make the first delta count from the
//! function's symbol. We write the older form, in which each tree starts with an absolute address,
//! because a function's fragments have no one symbol. Both forms are read.

use hashbrown::HashMap;
use rayon::prelude::*;
use relace_linker::AddressMap;

use super::copies;
use crate::analysis::Survey;
use crate::binary::{Section, SymbolFacts};
use crate::rewrite::plan::Plan;
use crate::support::encoding::{Cursor, Unreadable, push_signed, push_unsigned};

/// The section that gives the name for each GUID. It holds no address, so it is copied.
pub(super) const DESCRIPTIONS_SECTION: &str = ".pseudo_probe_desc";

/// The address of a probe whose instruction has no copy, as BOLT marks it.
const DELETED: u64 = i64::MAX as u64;

/// The flag of a record that is no probe. Its address field holds the GUID of the symbol that the
/// following probes count from.
const SENTINEL: u8 = 0x20;
const HAS_DISCRIMINATOR: u8 = 0x40;
const IS_DELTA: u8 = 0x80;

struct PseudoProbe {
    index: u64,
    /// Its type and attributes.
    flags: u8,
    discriminator: Option<u64>,
    /// `None` if it counts from a symbol that the file does not have.
    address: Option<u64>,
}

/// The section's content, with a probe for each copy of an instruction. `None` if it is damaged,
/// or counts from symbols that were stripped.
pub(super) fn rewrite(
    section: &Section,
    survey: &Survey,
    plan: &Plan,
    map: &AddressMap,
) -> Option<Vec<u8>> {
    let mut rewriter = PseudoProbeRewriter {
        survey,
        plan,
        map,
        symbols: symbols_by_guid(survey),
        cursor: Cursor::new(section.data, 0),
        start: None,
        last_read: None,
        is_absolute: false,
        bytes: Vec::with_capacity(section.data.len()),
        last_written: None,
    };
    while !rewriter.cursor.rest().is_empty() {
        rewriter.tree().ok()?;
    }
    (rewriter.is_absolute || !rewriter.symbols.is_empty()).then_some(rewriter.bytes)
}

/// For each GUID, the addresses of the functions of that name, in the reverse of their order in
/// `.symtab`.
fn symbols_by_guid(survey: &Survey) -> HashMap<u64, Vec<u64>> {
    let table = &survey.input.symbols;
    let functions =
        (table.symbols.par_iter()).filter(|it| it.is_function() && it.names_an_address());
    let guid = |name| u128::from_le_bytes(md5::compute(name).0) as u64;
    let guids: Vec<_> = functions
        .map(|it| (guid(table.name(it)), it.value()))
        .collect();
    let mut symbols: HashMap<u64, Vec<u64>> = HashMap::with_capacity(guids.len());
    for (guid, address) in guids.into_iter().rev() {
        symbols.entry(guid).or_default().push(address);
    }
    symbols
}

/// Reads the old section and writes the new one, in a single pass.
struct PseudoProbeRewriter<'a> {
    survey: &'a Survey<'a>,
    plan: &'a Plan<'a>,
    map: &'a AddressMap,
    symbols: HashMap<u64, Vec<u64>>,
    cursor: Cursor<'a>,
    /// The address of the symbol that the current probes count from.
    start: Option<u64>,
    /// The input address that the next delta counts from.
    last_read: Option<u64>,
    /// Whether the input has shown an absolute address. It is then in the older form, in which
    /// deltas run on from one tree to the next.
    is_absolute: bool,
    bytes: Vec<u8>,
    /// The output address of the last probe written in this tree.
    last_written: Option<u64>,
}

impl PseudoProbeRewriter<'_> {
    /// Rewrites one function's tree. Nodes are stored depth first, so a count of those still to
    /// come takes the place of recursion.
    fn tree(&mut self) -> Result<(), Unreadable> {
        self.last_written = None;
        let mut pending = self.node(true)?;
        while pending > 0 {
            push_unsigned(&mut self.bytes, self.cursor.unsigned()?);
            pending = (pending - 1).saturating_add(self.node(false)?);
        }
        Ok(())
    }

    /// Rewrites a node and its probes, and returns the number of its children.
    fn node(&mut self, is_root: bool) -> Result<u64, Unreadable> {
        let guid = self.read_u64()?;
        let (count, children) = (self.cursor.unsigned()?, self.cursor.unsigned()?);
        if is_root && !self.is_absolute && !(count > 0 && self.sentinel_follows()?) {
            self.restart(guid);
        }
        let (mut written, mut probes) = (0, Vec::new());
        for _ in 0..count {
            if let Some(probe) = self.read()? {
                for address in self.new_addresses(probe.address) {
                    self.write(&probe, address, &mut probes);
                    written += 1;
                }
            }
        }
        self.bytes.extend(guid.to_le_bytes());
        push_unsigned(&mut self.bytes, written);
        push_unsigned(&mut self.bytes, children);
        self.bytes.extend(probes);
        Ok(children)
    }

    fn read_u64(&mut self) -> Result<u64, Unreadable> {
        self.cursor.number(gimli::DW_EH_PE_udata8)
    }

    fn sentinel_follows(&self) -> Result<bool, Unreadable> {
        let mut ahead = self.cursor;
        ahead.unsigned()?;
        Ok(ahead.byte()? & SENTINEL != 0)
    }

    /// Makes the following deltas count from the function with this `guid`. Static functions may
    /// share a name. Their trees and their symbols are both in link order, so each tree takes the
    /// next symbol.
    fn restart(&mut self, guid: u64) {
        self.start = (self.symbols.get_mut(&guid)).and_then(|namesakes| match namesakes[..] {
            [only] => Some(only),
            _ => namesakes.pop(),
        });
        self.last_read = self.start;
    }

    /// Reads one record, and returns `None` if it is a sentinel.
    fn read(&mut self) -> Result<Option<PseudoProbe>, Unreadable> {
        let (index, flags) = (self.cursor.unsigned()?, self.cursor.byte()?);
        if flags & IS_DELTA != 0 {
            let delta = self.cursor.signed()?;
            self.last_read = self.last_read.map(|it| it.wrapping_add_signed(delta));
        } else if flags & SENTINEL != 0 {
            let guid = self.read_u64()?;
            self.restart(guid);
        } else {
            (self.last_read, self.start) = (Some(self.read_u64()?), None);
            self.is_absolute = true;
        }
        let discriminator = (flags & HAS_DISCRIMINATOR != 0).then(|| self.cursor.unsigned());
        let probe = PseudoProbe {
            index,
            flags: flags & !IS_DELTA,
            discriminator: discriminator.transpose()?,
            address: self.last_read,
        };
        Ok((flags & SENTINEL == 0).then_some(probe))
    }

    /// The output addresses for a probe at the input's `address`. There is always at least one.
    fn new_addresses(&self, address: Option<u64>) -> Vec<u64> {
        let Some(address) = address else {
            return vec![DELETED];
        };
        let functions = &self.survey.input.functions;
        // The probe of a block without instructions may lie just past its function.
        let ends_here = (self.start.and_then(|start| functions.containing(start)))
            .filter(|&id| functions[id].end() == address);
        match ends_here.or(functions.containing(address)) {
            Some(id) if self.plan.fate(id).is_moved() => {
                let copies = copies(self.survey, self.plan, self.map, address);
                match ends_here.is_some() || copies.is_empty() {
                    true => vec![DELETED],
                    false => copies,
                }
            }
            _ => vec![address],
        }
    }

    fn write(&mut self, probe: &PseudoProbe, address: u64, bytes: &mut Vec<u8>) {
        push_unsigned(bytes, probe.index);
        match self.last_written.replace(address) {
            Some(last) => {
                bytes.push(probe.flags | IS_DELTA);
                push_signed(bytes, address.wrapping_sub(last) as i64);
            }
            None => {
                bytes.push(probe.flags);
                bytes.extend(address.to_le_bytes());
            }
        }
        if let Some(discriminator) = probe.discriminator {
            push_unsigned(bytes, discriminator);
        }
    }
}
