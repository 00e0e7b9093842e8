//! Probes: places in the code that tracers and profile generators know by address.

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

/// The sections of probes as the output has them. Pseudo probes that cannot be read are left out.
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
        sections.extend(unloaded(pseudo::DESCRIPTIONS).map(|it| (*it, it.data.into())));
    }
    Ok(sections)
}

/// The new copies of the instruction at `address`, sorted.
fn copies(survey: &Survey, plan: &Plan, map: &AddressMap, address: u64) -> Vec<u64> {
    let functions = &survey.input.functions;
    let Some(id) = functions.containing(address) else {
        return Vec::new();
    };
    let mut outputs: Vec<u64> = map.outputs(address).collect();
    // A block that is reached by address has one more record, and inserted code may come first.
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
