//! Times the least work that any rewriter must do: find the functions, decode each instruction
//! once, and copy the file. `relace bench` shows this floor beside the time of a real rewrite.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::Context;
use rayon::prelude::*;
use relace_linker::InputFile;
use serde::{Deserialize, Serialize};

use crate::binary::Input;
use crate::support::error::Error;
use crate::support::threads::in_thread_pool;

/// The size of a binary, and the time to list its functions, decode them once and copy the file.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Floor {
    /// The size of the file.
    pub file_bytes: u64,
    /// How many functions it has.
    pub functions: u64,
    /// How many instructions they hold.
    pub instructions: u64,
    /// The time to find the functions.
    pub list_seconds: f64,
    /// The time to decode them.
    pub decode_seconds: f64,
    /// The time to copy the file.
    pub copy_seconds: f64,
}

impl Floor {
    /// Times the three steps on `input`. The copy is a temporary file in the folder `scratch`. If
    /// `threads` is `None`, there is one for each core.
    pub fn measure(input: &Path, scratch: &Path, threads: Option<usize>) -> Result<Self, Error> {
        in_thread_pool(threads, || {
            let name = input.display();
            let start = Instant::now();
            let bytes = InputFile::open(input)?;
            let read = Input::read(&bytes).with_context(|| format!("cannot use {name}"))?;
            let listed = Instant::now();
            let ids: Vec<_> = read.functions.ids().collect();
            let counts = ids
                .par_iter()
                .map(|&id| read.isa.decoder.count_instructions(read.code(id)));
            let instructions = counts.sum();
            let decoded = Instant::now();
            let mut copy = tempfile::tempfile_in(scratch)?;
            std::io::copy(&mut fs::File::open(input)?, &mut copy)
                .with_context(|| format!("cannot copy {name}"))?;
            Ok(Self {
                file_bytes: bytes.len() as u64,
                functions: ids.len() as u64,
                instructions,
                list_seconds: (listed - start).as_secs_f64(),
                decode_seconds: (decoded - listed).as_secs_f64(),
                copy_seconds: decoded.elapsed().as_secs_f64(),
            })
        })
    }

    /// The time of all three steps.
    pub fn seconds(&self) -> f64 {
        self.list_seconds + self.decode_seconds + self.copy_seconds
    }
}
