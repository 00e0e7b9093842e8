//! Updates probes: places in the code that tracers and profile generators know by address.
//!
//! `systemtap` handles `.note.stapsdt`, and `pseudo` handles `.pseudo_probe`. An instruction may
//! have several copies in the output, and both put a probe at each of them.

mod pseudo;
mod systemtap;

use std::borrow::Cow;

use anyhow::Result;
use relace_linker::AddressMap;

use crate::analysis::Survey;
use crate::binary::Section;
use crate::binary::probes::{PSEUDO_SECTION, SYSTEMTAP_SECTION};
use crate::rewrite::emit::Patch;
use crate::rewrite::plan::Plan;

/// The header and new contents of each section of probes. Pseudo probes that cannot be read are
/// left out. `patches` are the changes to the old code.
pub(crate) fn sections<'data>(
    survey: &Survey<'data>,
    plan: &Plan,
    map: &AddressMap,
    patches: &[Patch],
) -> Result<Vec<(Section<'data>, Cow<'data, [u8]>)>> {
    let unloaded = |name| survey.input.file.section(name).filter(|it| !it.is_loaded());
    let mut sections = Vec::new();
    if let Some(section) = unloaded(SYSTEMTAP_SECTION) {
        let notes = systemtap::rewrite(section, survey, plan, map, patches)?;
        sections.push((*section, notes.into()));
    }
    if let Some(section) = unloaded(PSEUDO_SECTION)
        && let Some(probes) = pseudo::rewrite(section, survey, plan, map)
    {
        sections.push((*section, probes.into()));
        sections.extend(unloaded(pseudo::DESCRIPTIONS_SECTION).map(|it| (*it, it.data.into())));
    }
    Ok(sections)
}

/// The output address of each new copy of the instruction at the input's `address`, sorted.
fn copies(survey: &Survey, plan: &Plan, map: &AddressMap, address: u64) -> Vec<u64> {
    let functions = &survey.input.functions;
    let Some(id) = functions.containing(address) else {
        return Vec::new();
    };
    let mut outputs: Vec<u64> = map.outputs(address).collect();
    // The start of a block that is reached by address has an extra record in the map. That one is
    // no copy of the instruction if code was inserted before it, so it is removed.
    let entries = plan.entries(survey.units.leader(id));
    if outputs.len() > 1
        && (functions[id].address == address || entries.iter().any(|it| it.address == address))
        && let Some(entry) = outputs
            .iter()
            .position(|&it| Some(it) == map.output(address))
    {
        outputs.swap_remove(entry);
    }
    outputs.sort_unstable();
    outputs.dedup();
    outputs
}
