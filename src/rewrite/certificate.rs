//! States what a rewrite has done, as the claims that the checker starts from.
//!
//! These come from the same address map as every other output address. The checker believes none of
//! them, so a mistake here can reject a right output, but cannot let a wrong one pass.

use crate::formats::certificate::{Certificate, EntryClaim, TableClaim};
use crate::rewrite::config::Pass;
use crate::rewrite::pipeline::{Emitted, Placed};

impl Placed<'_> {
    /// The certificate, but for the hash of the added routines, whose bytes are not final yet.
    pub(super) fn certificate(&self) -> Certificate {
        let Emitted {
            planned,
            code,
            extras,
            graph,
        } = &self.emitted;
        let (survey, plan, functions) = (
            &planned.survey,
            &planned.plan,
            &planned.survey.input.functions,
        );
        let mut entries = Vec::new();
        for id in functions.ids().filter(|&id| plan.fate(id).is_moved()) {
            let leader = survey.units.leader(id);
            let inner = if id == leader { plan.entries(id) } else { &[] };
            let inputs = inner
                .iter()
                .map(|it| it.address)
                .chain([functions[id].address]);
            entries.extend(inputs.filter_map(|input| {
                let output = self.addresses.map.output(input)?;
                Some(EntryClaim {
                    input,
                    output,
                    unit: leader.0,
                })
            }));
        }
        entries.sort_by_key(|it| it.input);
        entries.dedup_by_key(|it| it.input);
        let tables = code.table_copies.iter().filter_map(|&(table, block)| {
            Some(TableClaim {
                output: graph.block_address(block)?,
                ..table
            })
        });
        let mut tables = Vec::from_iter(tables);
        tables.sort_by_key(|it| it.output);
        let hot_bounds = planned.hot_text.patches(survey.input.isa, code, graph);
        let mut hot_bounds = Vec::from_iter(hot_bounds.iter().map(|it| it.place..it.end()));
        hot_bounds.sort_by_key(|it| it.start);
        Certificate {
            never_return: if tables.is_empty() {
                Vec::new()
            } else {
                survey.noreturn_callees.clone()
            },
            entries,
            tables,
            reused: extras.reuse.new_code(graph),
            hot_bounds,
            drops_branches: plan.passes.runs(Pass::RemoveUselessBranches),
            ..Certificate::default()
        }
    }
}
