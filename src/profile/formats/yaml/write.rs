//! Writes BOLT's YAML from the counts of each function's basic blocks.

use std::io::{self, BufWriter, Write};

use hashbrown::HashMap;

use super::{OUR_ORIGIN, VERSION};
use crate::binary::Names;

/// One function of the profile that is to be written.
#[derive(Clone, Debug, Default)]
pub(crate) struct FunctionCounts {
    pub(crate) address: u64,
    pub(crate) entry_count: u64,
    /// All of the function's blocks, in the order of their addresses.
    pub(crate) blocks: Vec<BlockCounts>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct BlockCounts {
    /// The block's offset in its function.
    pub(crate) offset: u32,
    pub(crate) instructions: u32,
    pub(crate) count: u64,
    pub(crate) calls: Vec<CallCounts>,
    /// The edges within the function, with the taken branch first.
    pub(crate) successors: Vec<SuccessorCounts>,
}

/// The calls from one instruction to one target.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CallCounts {
    /// The offset of the call in its block.
    pub(crate) offset: u32,
    /// The callee's address. It is written as unknown unless a function of the same profile starts
    /// there.
    pub(crate) target: u64,
    pub(crate) count: u64,
    pub(crate) mispredicted: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SuccessorCounts {
    /// An index into [`FunctionCounts::blocks`].
    pub(crate) block: u32,
    pub(crate) count: u64,
    pub(crate) mispredicted: u64,
}

/// Writes a profile of `functions`. The format names a function by its symbol, so those at whose
/// address no symbol starts are left out.
pub(crate) fn write_yaml(
    output: impl Write,
    binary_name: &str,
    build_id: Option<&[u8]>,
    functions: &[FunctionCounts],
    names: &Names,
) -> io::Result<()> {
    let mut output = BufWriter::with_capacity(1 << 16, output);
    let named: Vec<_> = functions
        .iter()
        .filter_map(|function| match names.location(function.address)? {
            (name, 0) => Some((name, function)),
            _ => None,
        })
        .collect();
    let ids: HashMap<u64, u32> = named
        .iter()
        .map(|(_, function)| function.address)
        .zip(1..)
        .collect();

    writeln!(output, "---\nheader:\n  profile-version: {VERSION}")?;
    writeln!(output, "  binary-name: {}", quoted(binary_name))?;
    if let Some(build_id) = build_id {
        writeln!(output, "  binary-build-id: '{}'", hex::encode(build_id))?;
    }
    writeln!(
        output,
        "  profile-flags: [ lbr ]\n  profile-origin: {OUR_ORIGIN}"
    )?;
    writeln!(output, "  dfs-order: false\n  hash-func: xxh3")?;
    writeln!(
        output,
        "functions:{}",
        if named.is_empty() { " []" } else { "" }
    )?;
    for (id, (name, function)) in (1..).zip(&named) {
        writeln!(
            output,
            "  - name: {}",
            quoted(&String::from_utf8_lossy(name))
        )?;
        writeln!(
            output,
            "    fid: {id}\n    hash: 0x0\n    exec: {}",
            function.entry_count
        )?;
        writeln!(output, "    nblocks: {}", function.blocks.len())?;
        write_blocks(&mut output, &function.blocks, &ids)?;
    }
    writeln!(output, "...")?;
    output.flush()
}

/// Quotes `text` when it is displayed. A JSON string is also a valid YAML string.
fn quoted(text: &str) -> serde_json::Value {
    text.into()
}

/// Writes the blocks that ran. `ids` maps the address of a function to its id in the file.
fn write_blocks(
    output: &mut impl Write,
    blocks: &[BlockCounts],
    ids: &HashMap<u64, u32>,
) -> io::Result<()> {
    let mut ran: Vec<_> = blocks
        .iter()
        .map(|block| block.count > 0 || !block.calls.is_empty())
        .collect();
    for (index, block) in blocks.iter().enumerate() {
        for successor in block
            .successors
            .iter()
            .filter(|successor| successor.count > 0)
        {
            ran[index] = true;
            ran[successor.block as usize] = true;
        }
    }
    if ran.contains(&true) {
        writeln!(output, "    blocks:")?;
    }
    for (id, block) in blocks.iter().enumerate().filter(|&(id, _)| ran[id]) {
        writeln!(
            output,
            "      - bid: {id}\n        insns: {}",
            block.instructions
        )?;
        writeln!(
            output,
            "        hash: {:#X}\n        exec: {}",
            block.offset, block.count
        )?;
        let calls = block.calls.iter().map(|call| {
            let callee = ids.get(&call.target).unwrap_or(&0);
            format!(
                "off: {:#X}, fid: {callee}, {}",
                call.offset,
                counts(call.count, call.mispredicted)
            )
        });
        write_list(output, "calls", calls)?;
        let successors = block.successors.iter();
        write_list(
            output,
            "succ",
            successors.map(|edge| {
                format!(
                    "bid: {}, {}",
                    edge.block,
                    counts(edge.count, edge.mispredicted)
                )
            }),
        )?;
    }
    Ok(())
}

fn counts(count: u64, mispredicted: u64) -> String {
    match mispredicted {
        0 => format!("cnt: {count}"),
        _ => format!("cnt: {count}, mis: {mispredicted}"),
    }
}

fn write_list(
    output: &mut impl Write,
    key: &str,
    items: impl Iterator<Item = String>,
) -> io::Result<()> {
    let items: Vec<_> = items.collect();
    if items.is_empty() {
        return Ok(());
    }
    writeln!(output, "        {key}: [ {{ {} }} ]", items.join(" }, { "))
}
