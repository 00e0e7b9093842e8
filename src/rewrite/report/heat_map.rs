//! The data for the HTML report's heat map: how many of the profiled run's instructions lie in each
//! cache line of the input, and how many would lie in each cache line of the output.

use std::ops::Range;

use rayon::prelude::*;
use relace_linker::{AddressMap, LinkGraph};
use serde::Serialize;

use crate::analysis::Survey;
use crate::profile::{Heat, block_weights, sum_by_function};
use crate::rewrite::emit::EmittedCode;
use crate::rewrite::place::reuse::ReusedOldCode;
use crate::rewrite::plan::Plan;
use crate::rewrite::transform::Temperature;

const LINE_SIZE: u64 = 64;
/// Sections of code that are nearer than this are drawn as one.
const LEAST_GAP: u64 = 64 << 10;

/// A stretch of the address space that holds code.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct CodeRegion {
    name: &'static str,
    start: u64,
    end: u64,
}

/// A cache line that ran.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheLineHeat {
    /// Its address divided by the size of a line.
    pub(crate) number: u64,
    /// The instructions executed in it. A block's are shared among its lines by their bytes.
    pub(crate) instructions: f64,
    /// The index of the function that executed the most in it.
    pub(crate) function: u32,
}

/// The picture of one file: the input, or the output.
#[derive(Clone, Debug)]
pub(crate) struct HeatMapSide {
    pub(crate) regions: Vec<CodeRegion>,
    /// By address.
    pub(crate) lines: Vec<CacheLineHeat>,
}

/// Where the executed instructions lie, before and after the rewrite.
#[derive(Clone, Debug)]
pub(crate) struct HeatMap {
    /// The input, and the output.
    pub(crate) sides: [HeatMapSide; 2],
    /// The instructions that each function executed.
    pub(crate) instructions: Vec<u64>,
    /// The bytes of the input's blocks that ran.
    pub(crate) bytes_run: u64,
    /// Whether the counts were inferred from plain samples, and so have no unit.
    pub(crate) is_inferred: bool,
}

impl HeatMap {
    /// `map` must hold every copied run, and not only the entry points.
    pub(crate) fn draw(
        survey: &Survey,
        plan: &Plan,
        heat: &Heat,
        code: &EmittedCode,
        reuse: &ReusedOldCode,
        map: &AddressMap,
        graph: &LinkGraph,
    ) -> Self {
        let weights = block_weights(heat, survey);
        let [before, after] = [false, true].map(|is_output| {
            let shares = weights.par_iter().flat_map_iter(|weight| {
                let mut places = vec![weight.range.clone()];
                if is_output && plan.fate(weight.function).is_moved() {
                    let copies = map.runs_in(weight.range.clone());
                    let copies =
                        copies.map(|it| it.output..it.output + u64::from(it.length.max(1)));
                    places = copies.collect();
                }
                spread(places, weight.instructions, weight.function.0)
            });
            sum_lines(shares.collect())
        });
        let old = |name| old_regions(&survey.input.functions.code, name);
        let mut regions = old(match reuse.has_new_code() {
            true => "Old code, and new code in its room",
            false => "Old code",
        });
        let old_end = survey.input.functions.span.end;
        regions.extend(new_region(code, graph, old_end, false));
        regions.extend(new_region(code, graph, old_end, true));
        Self {
            sides: [
                HeatMapSide {
                    regions: old("Code"),
                    lines: before,
                },
                HeatMapSide {
                    regions,
                    lines: after,
                },
            ],
            instructions: sum_by_function(&weights, survey.input.functions.len()),
            bytes_run: weights.iter().map(|it| it.range.end - it.range.start).sum(),
            is_inferred: heat.is_inferred,
        }
    }
}

/// Shares out the instructions of a block evenly over the bytes of its `places`.
fn spread(
    places: Vec<Range<u64>>,
    instructions: u64,
    function: u32,
) -> impl Iterator<Item = CacheLineHeat> {
    let size: u64 = places.iter().map(|place| place.end - place.start).sum();
    let places = places.into_iter().filter(|place| !place.is_empty());
    places.flat_map(move |Range { start, end }| {
        (start / LINE_SIZE..end.div_ceil(LINE_SIZE)).map(move |number| {
            let bytes = end.min((number + 1) * LINE_SIZE) - start.max(number * LINE_SIZE);
            CacheLineHeat {
                number,
                instructions: instructions as f64 * bytes as f64 / size as f64,
                function,
            }
        })
    })
}

/// Merges the shares that fall in the same line.
fn sum_lines(mut shares: Vec<CacheLineHeat>) -> Vec<CacheLineHeat> {
    shares.par_sort_by_key(|share| share.number);
    let lines = shares.chunk_by(|a, b| a.number == b.number);
    let sum = |shares: &[CacheLineHeat]| {
        let hottest = (shares.iter()).max_by(|a, b| a.instructions.total_cmp(&b.instructions));
        hottest.map(|&hottest| CacheLineHeat {
            instructions: shares.iter().map(|share| share.instructions).sum(),
            ..hottest
        })
    };
    lines.filter_map(sum).collect()
}

/// The input's sections of code, with those that lie close together joined into one region.
fn old_regions(sections: &[Range<u64>], name: &'static str) -> Vec<CodeRegion> {
    let neighbours = sections.chunk_by(|a, b| b.start.saturating_sub(a.end) < LEAST_GAP);
    let region = |sections: &[Range<u64>]| CodeRegion {
        name,
        start: sections[0].start,
        end: sections[sections.len() - 1].end,
    };
    neighbours.map(region).collect()
}

/// The hot or the cold fragments that lie past the input's code, and not in room that it left.
fn new_region(
    code: &EmittedCode,
    graph: &LinkGraph,
    old_end: u64,
    is_cold: bool,
) -> Option<CodeRegion> {
    let all = code
        .ranges(graph)
        .filter(|(it, _)| (it.temperature == Temperature::Cold) == is_cold)
        .map(|(_, range)| range)
        .filter(|range| range.start >= old_end)
        .reduce(|all, one| all.start.min(one.start)..all.end.max(one.end))?;
    Some(CodeRegion {
        name: if is_cold {
            "New cold code"
        } else {
            "New hot code"
        },
        start: all.start,
        end: all.end,
    })
}
