//! Jump tables where no relocation proves an entry. The old table is left alone, and the new body
//! gets a copy that is certainly long enough.

use std::borrow::Cow;
use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::Survey;
use super::findings::{Findings, Redirect};
use super::jumps::{Jump, Route};
use super::summaries::Shape;
use super::tables::Table;
use super::uses::Paths;
use super::values::Tracer;
use crate::ir::{FunctionId, Roles, SiteKind};
use crate::x86;

/// A table that may be longer than this is not copied.
const LENGTH_LIMIT: usize = 1 << 20;
/// So many words in a row that are no entry end a table.
const GAP_LIMIT: usize = 512;
/// A real table leads into the middle of no other function than its own cold part.
const FOREIGN_LIMIT: usize = 2;
/// Read from the wrong base, an entry overshoots into one of the next few functions at most.
const NEIGHBOURS: u32 = 8;

/// The tables that `jumps` go through, by address, each with the blocks it is believed to lead to.
pub(super) fn measure(
    survey: &Survey,
    unit: FunctionId,
    jumps: &[Jump],
    tracer: &mut Tracer,
) -> Vec<(Table, Vec<u64>)> {
    let mut tables: BTreeMap<u64, Table> = BTreeMap::new();
    for jump in jumps {
        let least = tracer.nearby_limit(jump.block) as u32 + 1;
        for Route { read, sum } in &jump.routes {
            let table = Table {
                unit,
                address: read.table,
                length: 0,
                width: read.width,
                is_relative: sum.is_some(),
            };
            let table = tables.entry(read.table).or_insert(table);
            table.length = table.length.max(least);
        }
    }
    let mut measured = Vec::new();
    let mut previous: Option<Table> = None;
    for table in tables.values() {
        let next = tables
            .range(table.address + 1..)
            .next()
            .map_or(u64::MAX, |(&address, _)| address);
        let table = match previous.filter(|previous| previous.includes(table)) {
            Some(outer) => Some(Table {
                length: ((outer.end() - table.address) / 8) as u32,
                ..*table
            }),
            None => upper_limit(survey, table, previous.map_or(0, |it| it.end())),
        };
        let Some(table) = table else { continue };
        let entries = table
            .entries(&survey.input.file)
            .take_while(|&(place, _)| place < next);
        let mut targets: Vec<u64> = entries
            .map(|(_, target)| target)
            .filter(|&target| is_own(survey, unit, target))
            .collect();
        targets.sort_unstable();
        targets.dedup();
        previous = Some(table);

        measured.extend((!targets.is_empty()).then_some((table, targets)));
    }
    measured
}

/// Keeps forwarding jumps off the targets of anything that could be a table of distances, whether
/// or not its user moves: a cold part that only a table reaches looks like a function.
pub(super) fn guard_possible_targets(survey: &Survey, id: FunctionId) {
    let (file, functions) = (&survey.input.file, &survey.input.functions);
    if !survey.units.parts(id).take(8).any(|part| {
        survey
            .summaries
            .shape(part)
            .contains(Shape::JUMPS_INDIRECTLY)
    }) {
        return;
    }
    let code = survey.summaries.decoded(id);
    let bases = code
        .sites
        .iter()
        .filter(|site| site.kind == SiteKind::Address)
        .map(|site| site.target(code.address));
    for (address, width) in bases.flat_map(|base| [(base, 4), (base, 8)]) {
        let length = (file.bytes_from(address).len() / usize::from(width)).min(LENGTH_LIMIT) as u32;
        for (_, target) in (Table {
            unit: id,
            address,
            length,
            width,
            is_relative: true,
        })
        .entries(file)
        {
            match functions.containing(target) {
                Some(other) if target != address && survey.may_start_instruction(other, target) => {
                    survey.marks.block_starts_at(other, target)
                }
                None if target != address && functions.is_code(target) => {}
                _ => break,
            }
        }
    }
}

/// Whether an instruction of the unit starts at `target`, and its address is no function's.
fn is_own(survey: &Survey, unit: FunctionId, target: u64) -> bool {
    let functions = &survey.input.functions;
    functions.containing(target).is_some_and(|id| {
        let is_inner = functions[id].address != target
            || survey.units.parts(unit).nth(1).is_some() && survey.is_split_part(id);
        survey.units.leader(id) == unit
            && is_inner
            && survey.summaries.decoded(id).starts_instruction(target)
    })
}

/// A real entry leads to an instruction, so the table has ended by the first one that does not.
/// `table.length` is what a nearby comparison suggests, and counts if a label lies in the extra part.
fn upper_limit(survey: &Survey, table: &Table, previous_end: u64) -> Option<Table> {
    let (file, functions) = (&survey.input.file, &survey.input.functions);
    let segment = file
        .load_at(table.address)
        .filter(|segment| !segment.is_writable())?;
    let room = (segment.stored().end - table.address) / u64::from(table.width);
    let longest = Table {
        length: room.min(LENGTH_LIMIT as u64) as u32,
        ..*table
    };
    let is_label = |word: u64| is_own(survey, table.unit, word);
    // A table of labels may be indexed from its middle.
    let earlier = (1..=GAP_LIMIT as u64).map_while(|words| {
        table
            .address
            .checked_sub(8 * words)
            .filter(|&place| place >= previous_end)
    });
    if !table.is_relative
        && earlier
            .filter_map(|place| file.read_u64(place))
            .any(is_label)
    {
        return None;
    }
    if table.is_relative && has_earlier_distance(survey, table, previous_end) {
        return None;
    }
    let null = if table.is_relative { table.address } else { 0 };
    let mut foreign: SmallVec<[FunctionId; 4]> = SmallVec::new();
    let mut may_be_entry = |target| match functions.containing(target) {
        Some(id) => {
            if survey.units.leader(id) != table.unit
                && functions[id].address != target
                && !foreign.contains(&id)
            {
                foreign.push(id);
            }
            foreign.len() <= FOREIGN_LIMIT && survey.may_start_instruction(id, target)
        }
        None => file
            .sections
            .iter()
            .any(|it| it.is_executable() && (it.address..=it.range().end).contains(&target)),
    };
    let (mut length, mut is_unbroken) = (0, true);
    for (index, (_, target)) in longest.entries(file).enumerate() {
        if index - length > GAP_LIMIT || (table.is_relative && !is_unbroken) {
            break;
        } else if target != null {
            // Labels may also be fields of structures, so after other data only a label counts.
            is_unbroken =
                (is_unbroken && may_be_entry(target)) || (!table.is_relative && is_label(target));
            length = if is_unbroken { index + 1 } else { length };
        }
    }
    let suggested = Table {
        length: table.length.min(longest.length),
        ..*table
    };
    if suggested
        .entries(file)
        .skip(length)
        .any(|(_, target)| is_own(survey, table.unit, target))
    {
        return Some(suggested);
    }
    (length > 0 && length < LENGTH_LIMIT).then_some(Table {
        length: length as u32,
        ..*table
    })
}

/// Whether a table of distances may be indexed from its middle: the words before it lead to
/// instructions too, one of them ours, and no table of a function just before explains them.
fn has_earlier_distance(survey: &Survey, table: &Table, previous_end: u64) -> bool {
    let (file, functions) = (&survey.input.file, &survey.input.functions);
    let width = u64::from(table.width);
    let distance_at = |place: u64| {
        let entry = Table {
            address: place,
            length: 1,
            ..*table
        };
        entry
            .entries(file)
            .next()
            .map(|(_, target)| target.wrapping_sub(place))
    };
    let places = (1..=GAP_LIMIT as u64).map_while(|words| {
        table
            .address
            .checked_sub(width * words)
            .filter(|&it| it >= previous_end)
    });
    let mut earlier = places.map_while(|place| {
        let distance = distance_at(place)?;
        let target = table.address.wrapping_add(distance);
        survey
            .may_start_instruction(functions.containing(target)?, target)
            .then_some((place, distance, target))
    });
    earlier.any(|(place, distance, target)| {
        let explains = |id: u32| {
            let code = survey.summaries.decoded(FunctionId(id));
            let taken = code.sites.iter().filter(|it| it.kind == SiteKind::Address);
            taken.map(|it| it.target(code.address)).any(|base| {
                base <= place
                    && (place - base).is_multiple_of(width)
                    && code.starts_instruction(base.wrapping_add(distance))
            })
        };
        let holder = functions.containing(target).map_or(0, |it| it.0);
        is_own(survey, table.unit, target)
            && !(holder.saturating_sub(NEIGHBOURS)..holder).any(explains)
    })
}

/// Adds a copy of each table, as far as its address, and a label loaded from it, feed only jumps.
/// Returns the jumps whose every route now leads to the new body.
pub(super) fn redirect(
    survey: &Survey,
    jumps: &[Jump],
    tables: &[(Table, Vec<u64>)],
    tracer: &mut Tracer,
    findings: &mut Findings,
) -> Vec<bool> {
    let body = tracer.body;
    let index_of = |route: &Route| {
        tables
            .binary_search_by_key(&route.read.table, |it| it.0.address)
            .ok()
    };
    let blocks_of: Vec<Vec<u32>> = tables
        .iter()
        .map(|(_, targets)| targets.iter().filter_map(|&it| body.block_at(it)).collect())
        .collect();
    let unknown: Vec<u32> = (0..)
        .zip(body.blocks.iter())
        .filter(|(_, it)| {
            it.size > 0 && (it.is_entry() || !it.is_live()) && !it.roles.contains(Roles::START)
        })
        .map(|it| it.0)
        .collect();
    let has_labels = tables.iter().any(|it| !it.0.is_relative)
        || body.blocks.iter().any(|it| it.roles.contains(Roles::LABEL));
    // Paths that cannot happen suggest routes through strings and the like.
    let leads_to_code = |route: &&Route| {
        let first = Table {
            address: route.read.table,
            length: 1,
            width: route.read.width,
            is_relative: true,
            unit: body.parts[0].id,
        };
        route.sum.is_none()
            || first
                .entries(&survey.input.file)
                .any(|(_, target)| survey.input.functions.is_code(target))
    };
    let successors = |jump: &Jump| -> Cow<[u32]> {
        let indices: Option<Vec<usize>> = jump
            .routes
            .iter()
            .filter(leads_to_code)
            .map(index_of)
            .collect();
        match indices.as_deref() {
            Some(&[index]) => blocks_of[index][..].into(),
            // A plain pointer is a tail call, unless the unit has labels.
            Some([]) if !jump.computes && !has_labels => Cow::default(),
            Some(indices @ [_, _, ..]) => indices
                .iter()
                .flat_map(|&index| &blocks_of[index])
                .copied()
                .collect(),
            _ => unknown[..].into(),
        }
    };
    let successors: Vec<Cow<[u32]>> = jumps.iter().map(successors).collect();
    let targets = |block| {
        jumps
            .binary_search_by_key(&block, |jump| jump.block)
            .map_or(&unknown[..], |index| &successors[index])
    };
    let paths = Paths {
        targets: &targets,
        final_callees: &survey.final_callees,
    };
    let mut routes_of: Vec<Vec<Route>> = vec![Vec::new(); tables.len()];
    for route in jumps.iter().flat_map(|jump| &jump.routes) {
        index_of(route)
            .into_iter()
            .for_each(|index| routes_of[index].push(*route));
    }
    for ((table, _), routes) in tables.iter().zip(routes_of) {
        // Entries that count from the table's start need the load and the sum to agree on it.
        let sets: Vec<Vec<Route>> = if table.is_relative {
            vec![routes]
        } else {
            by_origin(routes)
        };
        // Adjacent tables of addresses cannot be told apart, so they share one copy.
        let shared = findings
            .copies
            .last()
            .filter(|copy| copy.includes(table))
            .map(|copy| table.address - copy.address);
        let copy = findings.copies.len() as u32 - u32::from(shared.is_some());
        let redirects = sets
            .iter()
            .filter_map(|routes| redirect_all(table, copy, routes, tracer, &paths))
            .flatten();
        let before = findings.redirects.len();
        findings.redirects.extend(redirects.map(|it| Redirect {
            addend: it.addend + shared.unwrap_or(0) as i64,
            ..it
        }));
        if shared.is_none() && findings.redirects.len() > before {
            findings.copies.push(*table);
        }
    }
    findings.redirects.sort_by_key(|redirect| redirect.address);
    let is_redirected = |route: &Route| {
        route.read.origin.is_some_and(|origin| {
            findings
                .redirects
                .binary_search_by_key(&origin, |it| it.address)
                .is_ok()
        })
    };
    jumps
        .iter()
        .map(|jump| jump.routes.iter().any(is_redirected))
        .collect()
}

fn by_origin(mut routes: Vec<Route>) -> Vec<Vec<Route>> {
    routes.sort_by_key(|route| route.read.origin);
    routes
        .chunk_by(|a, b| a.read.origin == b.read.origin)
        .map(<[Route]>::to_vec)
        .collect()
}

/// A redirect for each instruction that gives `routes` the table's address, or none at all.
fn redirect_all(
    table: &Table,
    copy: u32,
    routes: &[Route],
    tracer: &mut Tracer,
    paths: &Paths,
) -> Option<Vec<Redirect>> {
    let (mut origins, mut allowed) = (Vec::new(), Vec::new());
    for Route { read, sum } in routes {
        (read.width == table.width && sum.is_some() == table.is_relative).then_some(())?;
        origins.push(read.origin?);
        allowed.push(read.loaded_at);
        match *sum {
            Some((added_at, origin)) => {
                origins.push(origin?);
                allowed.push(added_at);
            }
            None => tracer
                .only_feeds(read.loaded_at, &[], paths)
                .then_some(())?,
        }
    }
    allowed.sort_unstable();
    origins.sort_unstable();
    origins.dedup();
    let redirect = |address: u64| {
        (allowed.binary_search(&address).is_ok() || tracer.only_feeds(address, &allowed, paths))
            .then_some(())?;
        let code = &tracer
            .body
            .part_of(&tracer.body.blocks[tracer.body.block_at(address)? as usize])
            .code;
        let (field, kind, addend) = x86::constant_field(
            &code.bytes[(address - code.address) as usize..],
            address,
            table.address,
        )?;
        Some(Redirect {
            address,
            copy,
            field,
            kind,
            addend,
        })
    };
    origins.into_iter().map(redirect).collect()
}
