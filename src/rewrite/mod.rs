//! The rewriter: from an analysed input to the bytes of the output file.
//!
//! The input's bytes keep their addresses. A function that is rewritten gets a new body, normally
//! in a new segment, and the old code and data are patched to lead there as far as the evidence
//! allows. Every new byte goes through the in-process linker, `relace_linker`, and every output
//! address comes from it.
//!
//! ```text
//! survey, profile -> plan -> transform + emit -> first link -> metadata -> further links -> output
//!                    fates    fragments as       addresses,    unwind tables,               the file
//!                             linker blocks      address map   symbols, DWARF
//! ```
//!
//! | Module | Job |
//! |---|---|
//! | [`pipeline`] | the stages as types; start reading here |
//! | [`config`] | the user's options, and the settings that follow from them |
//! | [`plan`] | decides what happens to each function, and which passes run |
//! | [`transform`] | optimises the code of one unit, or adds counters to it |
//! | [`emit`] | writes the new code as blocks and edges of the link graph |
//! | [`runtime`] | adds routines that run at start-up, for counters or huge pages |
//! | [`place`] | runs the links, and packs new code into the room of dead code |
//! | [`metadata`] | rebuilds the tables that describe code |
//! | [`output`] | lays out and writes the ELF file |
//! | [`report`], [`warning`] | say what was done |
//! | [`experiment`] | lets a user's code take part |
//!
//! These terms are used throughout:
//!
//! - A *site* is an instruction that transfers control or holds an address. All others are only
//!   copied.
//! - A *unit* is a function with the compiler-made parts, such as `f.cold`, that share its frame.
//!   It moves or stays as a whole, and is known by its *leader*, the part with the lowest address.
//! - A *fragment* is a piece of a function that is emitted contiguously. It is one block to the
//!   linker.
//! - A function's *fate* says whether it moves, and whether pointers to it change.
//! - The *address map* translates input addresses to output addresses.
//!
//! This folder may use `support`, `formats`, `ir`, `isa`, `binary`, `analysis` and `profile`. It
//! knows nothing of `verify`, which checks its result independently, or of `commands`, which drive
//! it. It names no CPU, prints nothing, and gives the same output at any thread count.

mod certificate;
pub(crate) mod config;
pub(crate) mod emit;
pub(crate) mod experiment;
pub(crate) mod metadata;
pub(crate) mod output;
pub(crate) mod pipeline;
pub(crate) mod place;
pub(crate) mod plan;
pub(crate) mod report;
pub(crate) mod runtime;
pub(crate) mod transform;
pub(crate) mod warning;
