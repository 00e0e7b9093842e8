//! Decides which passes run on the functions of this program.

use super::passes::promote_calls::reader_of_flags;
use crate::analysis::Survey;
use crate::binary::probes::PSEUDO_SECTION;
use crate::profile::Heat;
use crate::rewrite::options::{Options, Pass};

/// With this many bytes in functions that ran, the processor forgets most branches between uses.
const LARGE_PROGRAM: u64 = 1 << 20;

pub(super) struct Choice {
    pub(super) passes: Vec<Pass>,
    /// One for each pass that was asked for, and is not safe here.
    pub(super) warnings: Vec<String>,
}

pub(super) fn choose(survey: &Survey, heat: Option<&Heat>, options: &Options) -> Choice {
    let functions = &survey.input.functions;
    let is_large = heat.is_some_and(|heat| {
        let ran = functions.ids().filter(|&id| heat.ran(id));
        ran.map(|id| u64::from(functions[id].size)).sum::<u64>() >= LARGE_PROGRAM
    });
    let mut choice = Choice {
        passes: Vec::new(),
        warnings: Vec::new(),
    };
    for &pass in Pass::ALL {
        let suits = is_large && matches!(pass, Pass::SpareBranches | Pass::Inline);
        if !options.runs_given(pass, pass.is_default() || suits) {
            continue;
        }
        match obstacle(pass, survey) {
            None => choice.passes.push(pass),
            Some(reason) if options.passes.contains_key(&pass) => {
                let warning = format!("{} did not run, as {reason}", pass.name());
                choice.warnings.push(warning);
            }
            Some(_) => {}
        }
    }
    choice
}

/// This depends on the input alone, so that updating its debug information does not change the code.
fn obstacle(pass: Pass, survey: &Survey) -> Option<String> {
    let file = &survey.input.file;
    match pass {
        Pass::PromoteCalls | Pass::PromoteJumps | Pass::BypassPlt | Pass::ShortenInstructions
            if file.isa.opt_in_passes.is_none() =>
        {
            Some("it has measured no gain, and so was not written for this CPU".into())
        }
        Pass::Inline if survey.habits.redirects_faults => {
            Some("a signal handler may return from the function that it interrupts".into())
        }
        // gdb breaks at only one address of a line in each scope, and we cannot add scopes.
        Pass::DuplicateTails | Pass::InvertLoops
            if file.has_debug_sections() || file.has_debug_link() =>
        {
            Some("the input has debug information, and breakpoints would miss the copies".into())
        }
        Pass::Inline => (file.section(PSEUDO_SECTION))
            .map(|_| "pseudo probes would miss the runs of the copies".into()),
        Pass::PromoteCalls => reader_of_flags(survey).map(|id| {
            let name = survey.input.name(id);
            format!(
                "{} may take the flags as an argument",
                String::from_utf8_lossy(&name)
            )
        }),
        _ => None,
    }
}
