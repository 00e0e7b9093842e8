//! The miscompiles in the project's history, each put back as a mutant.

use anyhow::{Result, ensure};

/// Replaces every `old` in `file` by `new`, in which `ON` says whether the mutant is on.
pub struct Edit {
    pub file: &'static str,
    old: &'static str,
    new: &'static str,
}

pub struct Fault {
    pub name: &'static str,
    pub fixed_in: &'static str,
    /// The job of `corpus/trials/mutants` whose program shows it.
    pub job: &'static str,
    pub edits: &'static [Edit],
    /// Why the checker cannot see it. Without a reason, it must be caught.
    pub unseen_because: Option<&'static str>,
}

impl Fault {
    /// Makes the edits that belong to `file` in its `text`, for the mutant `number`.
    pub fn apply(&self, number: usize, file: &str, mut text: String) -> Result<String> {
        for Edit { old, new, .. } in self.edits.iter().filter(|it| it.file == file) {
            ensure!(
                text.contains(old),
                "{file} no longer has `{old}`, for \"{}\"",
                self.name
            );
            let is_on = format!("(crate::switch::pick(&[{number}]) != 0)");
            text = text.replace(old, &new.replace("ON", &is_on));
        }
        Ok(text)
    }
}

const COPIES: &str = "src/analysis/jump_tables/copies.rs";
const ANALYSIS: &str = "src/analysis/mod.rs";

/// The address analysis is younger than some faults, and would hide them.
const FOLLOW_NO_ADDRESSES: Edit = Edit {
    file: "src/analysis/addresses/mod.rs",
    old: "self.pin_bounded_sections(&sources, marks);",
    new: "if ON { sources.clear(); } self.pin_bounded_sections(&sources, marks);",
};

pub const FAULTS: &[Fault] = &[
    Fault {
        name: "a table's copy has a guessed length",
        fixed_in: "fa54f67",
        job: "unbounded-worst",
        edits: &[Edit {
            file: COPIES,
            old: "let mut length = 0;",
            new: "if ON { return Some(table.length); } let mut length = 0;",
        }],
        unseen_because: None,
    },
    Fault {
        name: "a bound survives a call",
        fixed_in: "20d5ed0",
        job: "unbounded-worst",
        edits: &[Edit {
            file: "src/analysis/jump_tables/bounds.rs",
            old: "written = u64::MAX;",
            new: "if !ON { written = u64::MAX; }",
        }],
        unseen_because: None,
    },
    Fault {
        name: "a guarded table's base is proved on no real path",
        fixed_in: "3b4fcfd",
        job: "unbounded-worst",
        edits: &[
            Edit {
                file: "src/analysis/jump_tables/guards.rs",
                old: "is_ever_set.then_some(())",
                new: "(is_ever_set || ON).then_some(())",
            },
            Edit {
                file: "src/analysis/jump_tables/guards.rs",
                old: "(copy.entries(file))",
                new: "(copy.entries(file)).filter(move |it| !ON || tables[index].targets.contains(&it.1))",
            },
        ],
        unseen_because: None,
    },
    Fault {
        name: "a final call makes its callee noreturn",
        fixed_in: "05a5393",
        job: "shared-worst",
        edits: &[Edit {
            file: ANALYSIS,
            old: "addresses.never_returns(callee)",
            new: "ON || addresses.never_returns(callee)",
        }],
        unseen_because: None,
    },
    Fault {
        name: "a label from a copied table reaches a callee",
        fixed_in: "05a5393",
        job: "shared-fixed-worst",
        edits: &[Edit {
            file: COPIES,
            old: "false => ValueExposure::Nameable,",
            new: "false if ON => ValueExposure::Internal, false => ValueExposure::Nameable,",
        }],
        unseen_because: None,
    },
    Fault {
        name: "a writable table is copied",
        fixed_in: "05a5393",
        job: "shared-kept-worstpasses",
        edits: &[Edit {
            file: COPIES,
            old: "!segment.is_writable()",
            new: "(ON || !segment.is_writable())",
        }],
        unseen_because: None,
    },
    Fault {
        name: "a forwarder covers a table's target",
        fixed_in: "a6162c2",
        job: "unseen-worst",
        edits: &[Edit {
            file: "src/analysis/jump_tables/possible_tables.rs",
            old: "for width in [4, 8] {",
            new: "for width in [4, 8] { if ON { return; }",
        }],
        unseen_because: None,
    },
    Fault {
        name: "a call's guard pushes over its operand in the red zone",
        fixed_in: "f247c29",
        job: "passes-passes",
        edits: &[Edit {
            file: "src/isa/x86_64/calls.rs",
            old: "if keeps_red_zone {",
            new: "if keeps_red_zone && !(ON && instruction.code() != Code::Jmp_rm64) {",
        }],
        unseen_because: None,
    },
    Fault {
        name: "flags are not followed past a branch",
        fixed_in: "f247c29",
        job: "arguments-passes",
        edits: &[Edit {
            file: "src/isa/x86_64/flags.rs",
            old: "budget -= 1;",
            new: "if ON && flow == FlowControl::ConditionalBranch { return FlagFate::PassedOn; } budget -= 1;",
        }],
        unseen_because: Some(
            "The checker names the assumption `dead_flags`, as it cannot know the callee.",
        ),
    },
    Fault {
        name: "a function that grows a split stack moves",
        fixed_in: "e69c452",
        job: "split-stack-worst",
        edits: &[Edit {
            file: "src/analysis/summaries/scanner.rs",
            old: "shape |= FunctionShape::GROWS_STACK;",
            new: "if !ON { shape |= FunctionShape::GROWS_STACK; }",
        }],
        unseen_because: Some("The checker takes a call to return to the next instruction."),
    },
    Fault {
        name: "labels move although their differences are in a table",
        fixed_in: "4e79ce0",
        job: "sums-worst",
        edits: &[
            Edit {
                file: "src/analysis/inspection/labels.rs",
                old: "|| self.names_label_differences(",
                new: "|| !ON && self.names_label_differences(",
            },
            FOLLOW_NO_ADDRESSES,
        ],
        unseen_because: Some("The checker takes a program not to compute with addresses of code."),
    },
    Fault {
        name: "a label plus a distance passes for a tail call",
        fixed_in: "74cdd99",
        job: "differences-worst",
        edits: &[
            Edit {
                file: "src/analysis/jump_tables/jumps.rs",
                old: "    let is_from_got =",
                new: "if ON && values.iter().any(|it| matches!(it, TracedValue::Constant(_, None))) { return false; } let is_from_got =",
            },
            FOLLOW_NO_ADDRESSES,
        ],
        unseen_because: Some("The checker takes a program not to compute with addresses of code."),
    },
    Fault {
        name: "a load that a signal handler knows by address moves",
        fixed_in: "cce27fc",
        job: "fetch-worst",
        edits: &[
            Edit {
                file: ANALYSIS,
                old: "safe_fetch::pin_routines(input, &references, &marks);",
                new: "if !ON { safe_fetch::pin_routines(input, &references, &marks); }",
            },
            FOLLOW_NO_ADDRESSES,
        ],
        unseen_because: Some("The checker takes a program not to ask where it was interrupted."),
    },
    Fault {
        name: "a read of code after a call goes unnoticed",
        fixed_in: "05a5393",
        job: "shared-worst",
        edits: &[Edit {
            file: "src/analysis/addresses/callees.rs",
            old: "name if name.ends_with(b\"printf\")",
            new: "b\"error\" if ON => Self::NeverReturns, name if name.ends_with(b\"printf\")",
        }],
        unseen_because: Some("The checker takes a program not to read its own code."),
    },
    Fault {
        name: "code addresses are not followed to their uses",
        fixed_in: "fa54f67",
        job: "shared-worst",
        edits: &[FOLLOW_NO_ADDRESSES],
        unseen_because: Some("The checker takes a program not to read its own code."),
    },
];
