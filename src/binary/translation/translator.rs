//! The public interface for translating addresses between a rewritten file and its input, in both
//! directions. `relace map` is built on it.
//!
//! An output address has one place in the input. An input address may have several copies in the
//! output, as when its block was duplicated, or none, as when it was a jump that is no longer
//! needed.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use hashbrown::HashMap;
use rayon::prelude::*;
use relace_linker::InputFile;
use serde::Serialize;

use super::{TranslatedRange, Translation};
use crate::binary::{ADDRESS_LIMIT, Elf, Input, Names, SymbolTable};
use crate::formats::saved_map::SavedMap;
use crate::support::error::Error;

/// One place in the input, and where it is in the output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Place {
    /// Its address in the input. llvm-bolt's note does not record that of code which moved.
    pub input: Option<u64>,
    /// The profile name of the symbol that holds it in the input.
    pub function: Option<String>,
    /// Its distance from that symbol.
    pub offset: Option<u64>,
    /// Whether its function has a new body.
    pub moved: bool,
    /// Each of its new copies, which may be none, or its one address if it did not move. An
    /// address outside the file did not move, and has none.
    pub outputs: Vec<u64>,
}

/// The address map of one rewrite. All addresses are link-time addresses.
///
/// ```no_run
/// let translator = relace::Translator::open("server.fast".as_ref(), None)?;
/// println!("{:x?}", translator.output_address(0x60_1234).input);
/// # Ok::<(), relace::Error>(())
/// ```
pub struct Translator {
    translation: Translation,
    /// The new code, sorted by input address.
    copies: Vec<CodeCopy>,
    /// The greatest length in `copies`, which bounds how far back a search must look.
    longest: u32,
    /// The extents and profile names of the input's symbols, by address.
    symbols: Vec<(Range<u64>, String)>,
    /// Maps a profile name to its index in `symbols`.
    by_name: OnceLock<HashMap<String, usize>>,
    is_of_input: bool,
    /// The addresses that the opened file takes in memory.
    image: Range<u64>,
}

/// The `length` bytes at `input` have a copy at `output`. A re-encoded instruction, and the entry
/// of a moved function, have a length of one.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CodeCopy {
    input: u64,
    output: u64,
    length: u32,
}

impl Translator {
    /// Reads the note that `-enable-bat` left in `binary`, or else the `address_map` that was
    /// saved. With a saved map, `binary` may be the rewrite's input or its output.
    pub fn open(binary: &Path, address_map: Option<&Path>) -> Result<Self, Error> {
        Self::read(binary, address_map).map_err(Error)
    }

    fn read(binary: &Path, address_map: Option<&Path>) -> Result<Self> {
        let name = binary.display();
        let bytes = InputFile::open(binary)?;
        let file = Elf::parse(&bytes).with_context(|| format!("cannot use {name}"))?;
        let Some(path) = address_map else {
            let translation = Translation::read(&file).and_then(|found| {
                found.context("it was not written with -enable-bat; name a saved --address-map")
            });
            let translation = translation.with_context(|| format!("cannot use {name}"))?;
            return Ok(Self::of_output(translation, &file));
        };
        let saved = SavedMap::decode(&InputFile::open(path)?)
            .with_context(|| format!("cannot use {}", path.display()))?;
        if saved.has_output(file.build_id()) {
            return Ok(Self::of_output(
                Translation::of_runs(saved.runs, file.isa),
                &file,
            ));
        }
        ensure!(
            saved.has_input(file.bytes),
            "{} is the map of another rewrite: {name} is neither its input nor its output",
            path.display()
        );
        let symbols = extents(&Input::read(&bytes)?.profile_names(), &file);
        Ok(Self::new(
            Translation::of_runs(saved.runs, file.isa),
            symbols,
            &file,
            true,
        ))
    }

    fn of_output(translation: Translation, file: &Elf) -> Self {
        let nameless = translation.nameless();
        let names = translation.input_names(&SymbolTable::naming(file), &nameless);
        let symbols = extents(&names, file);
        Self::new(translation, symbols, file, false)
    }

    fn new(
        translation: Translation,
        symbols: Vec<(Range<u64>, String)>,
        file: &Elf,
        is_of_input: bool,
    ) -> Self {
        let copy = |it: &TranslatedRange| CodeCopy {
            input: it.input,
            output: it.output,
            length: it.copied.max(1),
        };
        // Added code, such as a closing jump, stands for an instruction in the range before it. It
        // is no second copy of that instruction.
        let is_tail = |pair: &[TranslatedRange]| {
            pair[1].copied == 0 && pair[1].input.wrapping_sub(pair[0].input) < pair[0].copied.into()
        };
        let ranges = translation.stretches();
        let later = ranges.windows(2).filter(|pair| !is_tail(pair));
        let mut copies: Vec<_> = (ranges.first().into_iter())
            .chain(later.map(|pair| &pair[1]))
            .map(copy)
            .chain(translation.entries().map(|(input, output)| CodeCopy {
                input,
                output,
                length: 1,
            }))
            .collect();
        copies.par_sort_unstable();
        Self {
            longest: copies.iter().map(|copy| copy.length).max().unwrap_or(0),
            translation,
            copies,
            symbols,
            by_name: OnceLock::new(),
            is_of_input,
            image: file.loads.first().map_or(0, |it| it.address)..file.memory_end(),
        }
    }

    /// Whether the file that was opened is the rewrite's input.
    pub fn is_of_input(&self) -> bool {
        self.is_of_input
    }

    /// Whether the output has new code at `address`.
    pub fn is_new_code(&self, address: u64) -> bool {
        self.translation.stretch_at(address).is_some()
    }

    /// What lies at `address` in the output. Old code is where it was in the input.
    pub fn output_address(&self, address: u64) -> Place {
        match self.translation.stretch_at(address) {
            Some(range) => Place {
                moved: true,
                ..self.place(range.input_of(address))
            },
            None => self.input_address(address),
        }
    }

    /// What became of `address` of the input.
    pub fn input_address(&self, address: u64) -> Place {
        if self.image.contains(&address) {
            return self.place(address);
        }
        Place {
            input: Some(address),
            function: None,
            offset: None,
            moved: false,
            outputs: Vec::new(),
        }
    }

    /// What became of the code at `offset` from the input's symbol with this profile name.
    pub fn symbol(&self, name: &str, offset: u64) -> Option<Place> {
        let by_name = self.by_name.get_or_init(|| {
            let names = self.symbols.iter().map(|(_, name)| name.clone());
            names.zip(0..).collect()
        });
        let index = (by_name.get(name)).or_else(|| by_name.get(&format!("{name}/1")))?;
        let extent = &self.symbols[*index].0;
        let address = extent.start.checked_add(offset)?;
        extent.contains(&address).then(|| self.place(address))
    }

    /// Describes an address of the input.
    fn place(&self, input: u64) -> Place {
        let after = self.symbols.partition_point(|it| it.0.start <= input);
        let symbol = self.symbols[..after].last().filter(|it| input < it.0.end);
        let mut outputs = self.copies_of(input);
        let moved =
            !outputs.is_empty() || symbol.is_some_and(|it| !self.copies_of(it.0.start).is_empty());
        outputs.extend((!moved).then_some(input));
        Place {
            input: (input < ADDRESS_LIMIT).then_some(input),
            function: symbol.map(|it| it.1.clone()),
            offset: symbol.map(|it| input - it.0.start),
            moved,
            outputs,
        }
    }

    /// The sorted output addresses of all copies of the byte at `input`.
    fn copies_of(&self, input: u64) -> Vec<u64> {
        let earlier = &self.copies[..self.copies.partition_point(|copy| copy.input <= input)];
        let mut outputs: Vec<u64> = (earlier.iter().rev())
            .map(|copy| (input - copy.input, copy))
            .take_while(|&(distance, _)| distance < self.longest.into())
            .filter(|&(distance, copy)| distance < copy.length.into())
            .map(|(distance, copy)| copy.output + distance)
            .collect();
        outputs.sort_unstable();
        outputs.dedup();
        outputs
    }
}

/// The extent and the profile name of each symbol. A symbol without a size reaches to the next, but
/// is cut off at the end of its section, so that it does not claim the PLT.
fn extents(names: &Names, file: &Elf) -> Vec<(Range<u64>, String)> {
    let code = Vec::from_iter(file.sections.iter().filter(|it| it.is_executable()));
    let owned = |(range, name): (Range<u64>, Cow<[u8]>)| {
        let section = code.iter().find(|it| it.range().contains(&range.start));
        let end = section.map_or(range.end, |it| it.range().end.min(range.end));
        (
            range.start..end,
            String::from_utf8_lossy(&name).into_owned(),
        )
    };
    names.extents().map(owned).collect()
}
