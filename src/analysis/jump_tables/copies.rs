//! Jump tables where no relocation proves an entry. The old table is left alone, and the new body
//! gets a copy: as long as a proved bound demands, or else behind a guard. With neither, the jump
//! goes through the old table to the old body.

use std::borrow::Cow;

use super::guards::{self, TableEdges};
use super::jumps::{BaseAddition, TableRoute, TracedJump};
use super::{JumpTable, TableWithTargets, bounds};
use crate::analysis::Survey;
use crate::analysis::findings::{Findings, Redirect};
use crate::analysis::tracing::{IndirectFlow, ValueTracer};
use crate::ir::{Body, Roles};
use crate::isa::{AddressField, Lowerer};

pub(in crate::analysis) fn copy_tables(
    survey: &Survey,
    jumps: &[TracedJump],
    tables: &[TableWithTargets],
    tracer: &mut ValueTracer,
    findings: &mut Findings,
) -> Vec<bool> {
    let body = tracer.body;
    let blocks_of: Vec<Vec<u32>> = tables
        .iter()
        .map(|known| {
            known
                .targets
                .iter()
                .filter_map(|&it| body.block_at(it))
                .collect()
        })
        .collect();
    let any_target: Vec<u32> = (0..)
        .zip(body.blocks.iter())
        .filter(|(_, it)| {
            it.size > 0 && (it.is_entry() || !it.is_live()) && !it.roles.contains(Roles::START)
        })
        .map(|it| it.0)
        .collect();
    let successors = successors_of(survey, body, jumps, tables, &blocks_of, &any_target);
    let targets = |block| {
        jumps
            .binary_search_by_key(&block, |jump| jump.block)
            .map_or(&any_target[..], |index| &successors[index])
    };
    let flow = IndirectFlow {
        targets: &targets,
        noreturn_callees: &survey.noreturn_callees,
    };

    let mut routes_of: Vec<Vec<TableRoute>> = vec![Vec::new(); tables.len()];
    for route in jumps.iter().flat_map(|jump| &jump.routes) {
        if let Some(index) = route.index_in(tables) {
            routes_of[index].push(*route);
        }
    }
    let mut lowerer = tracer.isa.semantics.lowerer();
    let (mut longest, mut unbounded) = (Vec::new(), Vec::new());
    for (TableWithTargets { table, .. }, routes) in tables.iter().zip(routes_of) {
        // Entries that count from the table's start need the load and the sum to agree on it.
        let sets = match table.is_relative {
            true => vec![routes.clone()],
            false => by_origin(routes.clone()),
        };
        let mut copy = JumpTable {
            length: 0,
            ..*table
        };
        let mut redirects = Vec::new();
        for routes in &sets {
            if let Some(length) = proved_length(survey, table, routes, tracer, &mut *lowerer)
                && let Some(found) = redirect_all(table, routes, tracer, &flow)
            {
                copy.length = copy.length.max(length);
                redirects.extend(found);
            }
        }
        longest.push(JumpTable {
            length: copy.length.max(table.length),
            ..copy
        });
        if !redirects.is_empty() {
            add_copy(copy, redirects, findings);
        } else if !survey.references.are_complete {
            unbounded.push((table, routes));
        }
    }

    let mut table_edges = None;
    for (table, routes) in unbounded {
        let find = || TableEdges::new(&survey.input.file, body, jumps, tables, &longest);
        let table_edges = table_edges.get_or_insert_with(find);
        let (copy, before) = (findings.guarded_copies.len() as u32, findings.guards.len());
        for route in &routes {
            if guards::can_guard(survey, table, route, tracer, &flow, table_edges).is_some() {
                findings.guards.push((route.read.loaded_at, copy));
            }
        }
        (findings.guarded_copies).extend((findings.guards.len() > before).then_some(*table));
    }

    findings.redirects.sort_by_key(|redirect| redirect.address);
    findings.guards.sort_unstable();
    findings.guards.dedup();
    let is_redirected = |route: &TableRoute| {
        route.read.origin.is_some_and(|origin| {
            findings
                .redirects
                .binary_search_by_key(&origin, |it| it.address)
                .is_ok()
        }) || (findings.guards)
            .binary_search_by_key(&route.read.loaded_at, |it| it.0)
            .is_ok()
    };
    jumps
        .iter()
        .map(|jump| jump.routes.iter().any(is_redirected))
        .collect()
}

fn successors_of<'a>(
    survey: &Survey,
    body: &Body,
    jumps: &[TracedJump],
    tables: &[TableWithTargets],
    blocks_of: &'a [Vec<u32>],
    any_target: &'a [u32],
) -> Vec<Cow<'a, [u32]>> {
    let has_labels = tables.iter().any(|it| !it.table.is_relative)
        || body.blocks.iter().any(|it| it.roles.contains(Roles::LABEL));
    // Paths that cannot happen suggest routes through strings and the like.
    let leads_to_code = |route: &&TableRoute| {
        let first = JumpTable {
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
    let successors = |jump: &TracedJump| -> Cow<'a, [u32]> {
        let indices: Option<Vec<usize>> = jump
            .routes
            .iter()
            .filter(leads_to_code)
            .map(|route| route.index_in(tables))
            .collect();
        match indices.as_deref() {
            Some(&[index]) => blocks_of[index][..].into(),
            // A plain pointer is a tail call, unless the unit has labels.
            Some([]) if !jump.is_computed && !has_labels => Cow::default(),
            Some(indices @ [_, _, ..]) => indices
                .iter()
                .flat_map(|&index| &blocks_of[index])
                .copied()
                .collect(),
            _ => any_target.into(),
        }
    };
    jumps.iter().map(successors).collect()
}

/// How many entries a copy needs so that none of the loads of `routes` can read past it.
fn proved_length(
    survey: &Survey,
    table: &JumpTable,
    routes: &[TableRoute],
    tracer: &ValueTracer,
    lowerer: &mut dyn Lowerer,
) -> Option<u32> {
    let mut length = 0;
    for address in routes.iter().map(|route| route.read.loaded_at) {
        let bound = bounds::prove(tracer, lowerer, tracer.body.block_at(address)?, address)?;
        let entries = bound.last_offset.div_ceil(table.width.into()) as u32 + 1;
        // A guard is smaller than a copy of 256 entries, most of which would be other data.
        let is_wasteful = bound.is_loose
            && entries > 2 * table.length
            && tracer
                .isa
                .encoder
                .is_guardable_read(survey.input.file.bytes_from(address));
        (!is_wasteful).then_some(())?;
        length = length.max(entries);
    }
    // With relocations, the entries that they do not prove may lead to a body that is gone.
    (length <= table.length || !survey.references.are_complete).then_some(())?;
    let whole = JumpTable { length, ..*table };
    let segment = survey.input.file.load_at(table.address)?;
    (whole.end() <= segment.stored().end).then_some(length)
}

/// Tables of addresses that overlap share one copy, if the earlier covers the later.
fn add_copy(table: JumpTable, redirects: Vec<Redirect>, findings: &mut Findings) {
    let covers = |copy: &&JumpTable| copy.includes(&table) && table.end() <= copy.end();
    let shared = findings
        .copies
        .last()
        .filter(covers)
        .map(|copy| table.address - copy.address);
    findings.copies.extend(shared.is_none().then_some(table));
    findings
        .redirects
        .extend(redirects.into_iter().map(|it| Redirect {
            copy: findings.copies.len() as u32 - 1,
            field: AddressField {
                addend: it.field.addend + shared.unwrap_or(0) as i64,
                ..it.field
            },
            ..it
        }));
}

fn by_origin(mut routes: Vec<TableRoute>) -> Vec<Vec<TableRoute>> {
    routes.sort_by_key(|route| route.read.origin);
    routes
        .chunk_by(|a, b| a.read.origin == b.read.origin)
        .map(<[TableRoute]>::to_vec)
        .collect()
}

/// A redirect for each instruction that gives `routes` the table's address, or none at all.
/// Which copy they name is left to [`add_copy`].
fn redirect_all(
    table: &JumpTable,
    routes: &[TableRoute],
    tracer: &mut ValueTracer,
    flow: &IndirectFlow,
) -> Option<Vec<Redirect>> {
    let (mut origins, mut allowed) = (Vec::new(), Vec::new());
    for TableRoute { read, sum } in routes {
        (read.width == table.width && sum.is_some() == table.is_relative).then_some(())?;
        origins.push(read.origin?);
        allowed.push(read.loaded_at);
        match *sum {
            Some(BaseAddition { added_at, origin }) => {
                origins.push(origin?);
                allowed.push(added_at);
            }
            None => tracer.only_feeds(read.loaded_at, &[], flow).then_some(())?,
        }
    }
    allowed.sort_unstable();
    origins.sort_unstable();
    origins.dedup();
    let redirect = |address: u64| {
        (allowed.binary_search(&address).is_ok() || tracer.only_feeds(address, &allowed, flow))
            .then_some(())?;
        let code = &tracer
            .body
            .part_of(&tracer.body.blocks[tracer.body.block_at(address)? as usize])
            .code;
        let field = tracer.isa.encoder.constant_field(
            &code.bytes[(address - code.address) as usize..],
            address,
            table.address,
        )?;
        Some(Redirect {
            address,
            copy: 0,
            field,
        })
    };
    origins.into_iter().map(redirect).collect()
}
