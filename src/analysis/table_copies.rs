//! Jump tables where no relocation proves an entry. The old table is left alone, and the new body
//! gets a copy that is certainly long enough.

use std::borrow::Cow;

use super::Survey;
use super::findings::{Findings, Redirect};
use super::jumps::{Jump, Route};
use super::tables::Table;
use super::tracer::Tracer;
use super::uses::Paths;
use crate::ir::Roles;
use crate::x86;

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
