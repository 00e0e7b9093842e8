//! Parses BOLT's YAML into branch records or samples.
//!
//! The file does not say where a block ends, so the record of an edge has the start of its block as
//! its source. The profile is marked as translated, which allows that. The fields of the types
//! below are named after the keys in the file.

use anyhow::{Context, Result, ensure};
use hashbrown::HashMap;
use serde::Deserialize;

use super::{OUR_ORIGIN, VERSION};
use crate::profile::{NamedBranch, NamedLocation, NamedProfile};

#[derive(Deserialize)]
struct YamlDocument {
    header: YamlHeader,
    functions: Option<Vec<YamlFunction>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct YamlHeader {
    profile_version: u32,
    binary_build_id: Option<String>,
    /// Holds `sample` if the blocks have plain samples and no edges.
    profile_flags: Vec<String>,
    profile_origin: Option<String>,
    profile_events: Option<String>,
    /// Whether blocks are numbered depth-first, and not in the order of their addresses.
    dfs_order: Option<bool>,
}

#[derive(Deserialize)]
struct YamlFunction {
    name: String,
    /// The id by which calls refer to the function.
    fid: u32,
    /// How often the function was entered.
    exec: u64,
    #[serde(default)]
    blocks: Vec<YamlBlock>,
}

#[derive(Deserialize)]
struct YamlBlock {
    /// The block's number in its function. Blocks that never ran may be missing from the list.
    bid: u32,
    #[serde(default)]
    hash: u64,
    /// The number of plain samples in the block.
    #[serde(default)]
    events: u64,
    #[serde(default)]
    calls: Vec<YamlCall>,
    #[serde(default)]
    succ: Vec<YamlSuccessor>,
}

#[derive(Deserialize)]
struct YamlCall {
    /// The offset of the call in its block.
    off: u32,
    /// The callee's id, or zero if it is unknown.
    fid: u32,
    /// Which of the callee's entry points was called. Zero is the main one.
    #[serde(default)]
    disc: u32,
    cnt: u64,
    /// How many of the `cnt` executions were mispredicted.
    #[serde(default)]
    mis: u64,
}

#[derive(Deserialize)]
struct YamlSuccessor {
    bid: u32,
    cnt: u64,
    #[serde(default)]
    mis: u64,
}

pub(crate) fn parse(file: &[u8]) -> Result<NamedProfile> {
    // Real profiles are far beyond the parser's default limits on size. Its limits on aliases and
    // on nesting stay in force.
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_total_scalar_bytes: usize::MAX,
        },
    };
    let YamlDocument { header, functions } =
        serde_saphyr::from_slice_with_options(file, options).context("it is damaged YAML")?;
    let version = header.profile_version;
    ensure!(
        version == VERSION,
        "its version is {version}, and only {VERSION} is known"
    );
    let mut functions = functions.unwrap_or_default();
    for function in &mut functions {
        function.blocks.sort_by_key(|block| block.bid);
    }
    let blocks = || functions.iter().flat_map(|function| &function.blocks);
    ensure!(
        blocks().any(|block| block.hash != 0) || blocks().all(|block| block.bid == 0),
        "its blocks have no hashes, so they cannot be placed; write it again as fdata"
    );

    let mut profile = NamedProfile::default();
    // llvm-bolt writes `<unknown>` for a binary that has no id.
    if let Some(Ok(build_id)) = header.binary_build_id.as_ref().map(hex::decode) {
        profile.set_build_id(&build_id);
    }
    if header.profile_flags.iter().any(|flag| flag == "sample") {
        profile.set_event(header.profile_events.as_deref().unwrap_or_default());
    } else {
        profile.translated = true;
    }
    let mut callees = HashMap::new();
    for function in &functions {
        // A name may end with the number of its aliases, as in `name(*2)`.
        let name = function
            .name
            .rsplit_once("(*")
            .map_or(&*function.name, |(name, _)| name);
        let callee = YamlCallee {
            location: profile.location(name.as_bytes(), 0),
            unexplained: function.exec,
        };
        ensure!(
            callees.insert(function.fid, callee).is_none(),
            "two functions have the id {}",
            function.fid
        );
    }
    for function in &functions {
        let offsets = offsets(&function.blocks, &header);
        add_function(&mut profile, function, &offsets, &mut callees);
    }
    for function in &functions {
        let YamlCallee {
            location,
            unexplained,
        } = callees[&function.fid];
        if unexplained > 0 && !profile.is_sampled() {
            profile.add_branch(NamedLocation::OUTSIDE, location, unexplained);
        }
    }
    Ok(profile)
}

/// A function as the target of calls.
#[derive(Clone, Copy)]
struct YamlCallee {
    location: NamedLocation,
    /// How many of its executions no call in the file accounts for so far. What remains at the end
    /// becomes a branch from outside the binary.
    unexplained: u64,
}

const UNPLACED: u64 = NamedLocation::UNPLACED as u64;

/// Returns the index of the block numbered `id`. `blocks` must be sorted by number.
fn position(blocks: &[YamlBlock], id: u32) -> Option<usize> {
    blocks.binary_search_by_key(&id, |block| block.bid).ok()
}

/// Returns the offset of each block in its function, or [`UNPLACED`] for a block that has no hash.
fn offsets(blocks: &[YamlBlock], header: &YamlHeader) -> Vec<u64> {
    if header.profile_origin.as_deref() == Some(OUR_ORIGIN) {
        return blocks
            .iter()
            .map(|block| block.hash.min(UNPLACED))
            .collect();
    }
    let in_input_order = header.dfs_order == Some(false);
    let low_bits = |block: &YamlBlock| block.hash & 0xffff;
    let mut offsets = vec![UNPLACED; blocks.len()];
    let mut previous = 0;
    for (index, block) in blocks.iter().enumerate() {
        if block.hash == 0 && block.bid != 0 {
            continue;
        }
        if offsets[index] == UNPLACED {
            // Offsets rise in input order, so a fall means that the 16 bits have wrapped.
            let mut offset = previous & !0xffff | low_bits(block);
            if offset < previous {
                offset += 0x1_0000;
            }
            if in_input_order {
                previous = offset;
            }
            offsets[index] = offset;
        }
        // llvm-bolt splits a conditional tail call off into an extra block at the end of the
        // function, which has the offset of the block that it came from. That is not a wrap.
        for successor in block
            .succ
            .iter()
            .filter_map(|successor| position(blocks, successor.bid))
        {
            if successor > index
                && blocks[successor].hash != 0
                && low_bits(&blocks[successor]) == low_bits(block)
            {
                offsets[successor] = offsets[index];
            }
        }
    }
    offsets
}

/// Adds the samples of `function`, or its calls and edges, to `profile`.
fn add_function(
    profile: &mut NamedProfile,
    function: &YamlFunction,
    offsets: &[u64],
    callees: &mut HashMap<u32, YamlCallee>,
) {
    let start = callees[&function.fid].location;
    for (block, &offset) in function.blocks.iter().zip(offsets) {
        if profile.is_sampled() {
            if block.events > 0 {
                profile.add_sample(start.at(offset), block.events);
            }
            continue;
        }
        for call in block.calls.iter().filter(|call| call.cnt > 0) {
            // The file does not give the offset of a secondary entry point, so a call to one has an
            // unknown target.
            let callee = callees
                .get_mut(&call.fid)
                .filter(|_| call.fid != 0 && call.disc == 0);
            let to = callee.map_or(NamedLocation::OUTSIDE, |callee| {
                callee.unexplained = callee.unexplained.saturating_sub(call.cnt);
                callee.location
            });
            let from = start.at(offset + u64::from(call.off));
            profile.branches.push(NamedBranch {
                from,
                to,
                mispredicted: call.mis,
                count: call.cnt,
            });
        }
        for successor in block.succ.iter().filter(|successor| successor.cnt > 0) {
            let target =
                position(&function.blocks, successor.bid).map_or(UNPLACED, |index| offsets[index]);
            let is_tail_call_block =
                target == offset && offset != UNPLACED && successor.bid != block.bid;
            if !is_tail_call_block {
                profile.branches.push(NamedBranch {
                    from: start.at(offset),
                    to: start.at(target),
                    mispredicted: successor.mis,
                    count: successor.cnt,
                });
            }
        }
    }
}
