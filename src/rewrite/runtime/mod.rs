//! Code that runs before the program's own: the routines for counters and for huge pages.

mod counters;
mod hook;
mod hot_text;
mod huge_pages;

use anyhow::Result;
use relace_linker::{AddressMap, BlockId, LinkGraph};

use self::counters::Runtime;
pub(crate) use self::counters::counter_file_size;
use self::hook::Hook;
pub(crate) use self::hot_text::HotText;
use crate::binary::Input;
use crate::isa::Environment;
use crate::rewrite::config::Config;
use crate::rewrite::emit::{Code, Patch, RoutineUnwind, placed_address};
use crate::rewrite::plan::Plan;
use crate::rewrite::warning::Warning;

/// The one start-up routine of an output, in the graph.
pub(crate) struct StartUp {
    hook: Hook,
    routine: BlockId,
    runtime: Option<Runtime>,
}

impl StartUp {
    /// Adds the routine that the configuration needs, if any. The code must have its final order.
    pub(crate) fn add(
        input: &Input,
        plan: &Plan,
        code: &Code,
        config: &Config,
        graph: &mut LinkGraph,
    ) -> Result<Option<Self>> {
        if let Some((counters, settings)) = code.counters.as_ref().zip(config.instrumentation) {
            let hook = Hook::find(input)?;
            let (runtime, routine) =
                Runtime::add(input.isa, counters, settings, &hook, plan, code, graph)?;
            return Ok(Some(Self {
                hook,
                routine,
                runtime: Some(runtime),
            }));
        }
        if !config.huge_pages {
            if config.hot_text {
                huge_pages::pad(input.isa, code, graph);
            }
            return Ok(None);
        }
        let added = huge_pages::add(input, plan, code, graph)?;
        Ok(added.map(|(hook, routine)| Self {
            hook,
            routine,
            runtime: None,
        }))
    }

    /// Adds the data that the routine needs, once the code is linked.
    pub(crate) fn add_data(
        &self,
        input: &Input,
        plan: &Plan,
        code: &Code,
        map: &AddressMap,
        graph: &mut LinkGraph,
    ) {
        if let Some((runtime, counters)) = self.runtime.as_ref().zip(code.counters.as_ref()) {
            runtime.add_description(input, counters, plan, map, graph);
        }
    }

    pub(crate) fn frame(&self) -> Option<&RoutineUnwind> {
        Some(&self.runtime.as_ref()?.recorder)
    }

    /// Makes the routine run first, through `entry` or `patches`.
    pub(crate) fn install(
        &self,
        graph: &LinkGraph,
        entry: &mut u64,
        patches: &mut Vec<Patch>,
    ) -> Result<()> {
        (self.hook).install(placed_address(graph, self.routine, 0)?, entry, patches);
        Ok(())
    }

    pub(crate) fn warning(&self) -> Option<Warning> {
        (self.runtime.is_some() && self.hook.environment == Environment::Unavailable)
            .then_some(Warning::CounterVariableIgnored)
    }
}
