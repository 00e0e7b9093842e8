//! Turns YAML's blocks into branch records that start where their block does.

use anyhow::{Context, Result, ensure};
use hashbrown::HashMap;
use serde::Deserialize;

use super::{OUR_ORIGIN, VERSION};
use crate::profile::model::BranchRecord;
use crate::profile::{NamedLocation, NamedProfile};

#[derive(Deserialize)]
struct Document {
    header: Header,
    functions: Option<Vec<Function>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Header {
    profile_version: u32,
    binary_build_id: Option<String>,
    profile_flags: Vec<String>,
    profile_origin: Option<String>,
    profile_events: Option<String>,
    dfs_order: Option<bool>,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    fid: u32,
    exec: u64,
    #[serde(default)]
    blocks: Vec<Block>,
}

#[derive(Deserialize)]
struct Block {
    bid: u32,
    #[serde(default)]
    hash: u64,
    #[serde(default)]
    events: u64,
    #[serde(default)]
    calls: Vec<Call>,
    #[serde(default)]
    succ: Vec<Successor>,
}

#[derive(Deserialize)]
struct Call {
    off: u32,
    fid: u32,
    /// Which of the callee's entries.
    #[serde(default)]
    disc: u32,
    cnt: u64,
    #[serde(default)]
    mis: u64,
}

#[derive(Deserialize)]
struct Successor {
    bid: u32,
    cnt: u64,
    #[serde(default)]
    mis: u64,
}

pub(crate) fn parse(file: &[u8]) -> Result<NamedProfile> {
    // Real profiles are far beyond the default limits on size. Those on aliases and depth stay.
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_total_scalar_bytes: usize::MAX,
        },
    };
    let Document { header, functions } =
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
    let mut entries = HashMap::new();
    for function in &functions {
        // A name may end with the number of its aliases, as in `name(*2)`.
        let name = function
            .name
            .rsplit_once("(*")
            .map_or(&*function.name, |(name, _)| name);
        let entry = Entry {
            location: profile.location(name.as_bytes(), 0),
            unexplained: function.exec,
        };
        ensure!(
            entries.insert(function.fid, entry).is_none(),
            "two functions have the id {}",
            function.fid
        );
    }
    for function in &functions {
        let offsets = offsets(&function.blocks, &header);
        add_function(&mut profile, function, &offsets, &mut entries);
    }
    for function in &functions {
        let Entry {
            location,
            unexplained,
        } = entries[&function.fid];
        if unexplained > 0 && !profile.is_sampled() {
            profile.add_branch(NamedLocation::OUTSIDE, location, unexplained);
        }
    }
    Ok(profile)
}

#[derive(Clone, Copy)]
struct Entry {
    location: NamedLocation,
    /// The executions for which no call has been seen.
    unexplained: u64,
}

const UNPLACED: u64 = NamedLocation::UNPLACED as u64;

fn position(blocks: &[Block], id: u32) -> Option<usize> {
    blocks.binary_search_by_key(&id, |block| block.bid).ok()
}

/// The offset of each block in its function.
fn offsets(blocks: &[Block], header: &Header) -> Vec<u64> {
    if header.profile_origin.as_deref() == Some(OUR_ORIGIN) {
        return blocks
            .iter()
            .map(|block| block.hash.min(UNPLACED))
            .collect();
    }
    let in_input_order = header.dfs_order == Some(false);
    let low_bits = |block: &Block| block.hash & 0xffff;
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
        // llvm-bolt gives a conditional tail call an extra block, with the offset of the real one.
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

fn add_function(
    profile: &mut NamedProfile,
    function: &Function,
    offsets: &[u64],
    entries: &mut HashMap<u32, Entry>,
) {
    let start = entries[&function.fid].location;
    for (block, &offset) in function.blocks.iter().zip(offsets) {
        if profile.is_sampled() {
            if block.events > 0 {
                profile.add_sample(start.at(offset), block.events);
            }
            continue;
        }
        for call in block.calls.iter().filter(|call| call.cnt > 0) {
            // The offset of a secondary entry is not recorded.
            let callee = entries
                .get_mut(&call.fid)
                .filter(|_| call.fid != 0 && call.disc == 0);
            let to = callee.map_or(NamedLocation::OUTSIDE, |callee| {
                callee.unexplained = callee.unexplained.saturating_sub(call.cnt);
                callee.location
            });
            let from = start.at(offset + u64::from(call.off));
            profile.branches.push(BranchRecord {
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
                profile.branches.push(BranchRecord {
                    from: start.at(offset),
                    to: start.at(target),
                    mispredicted: successor.mis,
                    count: successor.cnt,
                });
            }
        }
    }
}
