//! Where calls lead, through the PLT and the GOT, and what library functions do with pointers.
//!
//! A walk can follow a code address into a callee in the same file. For an imported function it has
//! only the name, so this file lists the well-known functions that read or write through an
//! argument.

use hashbrown::{HashMap, HashSet};
use object::LittleEndian as LE;
use object::elf::{self, Rela64};
use rayon::prelude::*;

use super::stored;
use crate::analysis::references::RELOCATIONS_PER_TASK;
use crate::analysis::summaries::{FunctionShape, Summaries};
use crate::binary::{FunctionTraits, Input, Section};
use crate::ir::{FunctionId, Site, SiteKind};
use crate::isa::RelocationKind;

/// What a call reaches, as far as that matters to a code address among its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Callee {
    /// Code of this file.
    Local(u64),
    /// A library function that reads or writes through some arguments. Bit `n` of each mask stands
    /// for argument `n`, counted from zero.
    Accesses { reads: u8, writes: u8 },
    /// `mprotect`, which a program needs before it can write to its code.
    ChangesProtection,
    /// `sigaction`.
    InstallsHandler,
    /// It throws, jumps away or ends the process.
    NeverReturns,
    /// It only formats its arguments.
    Prints,
    /// It is taken to call, store or compare a code address, as most functions that receive one do.
    Unknown,
}

impl Callee {
    /// What `memcpy` does. This is also assumed of any IFUNC that has no name, since those are
    /// mostly the string functions of a static C library.
    const LIKE_MEMCPY: Self = Self::Accesses {
        reads: 0b10,
        writes: 0b1,
    };

    /// What the library function `name` does. Its internal and fortified forms count as the same.
    fn named(name: &[u8]) -> Self {
        let accesses = |reads, writes| Self::Accesses { reads, writes };
        let name = name.strip_prefix(b"__").unwrap_or(name);
        match name.strip_suffix(b"_chk").unwrap_or(name) {
            b"sigaction" | b"libc_sigaction" => Self::InstallsHandler,
            b"memcpy" | b"memmove" | b"mempcpy" => Self::LIKE_MEMCPY,
            b"mprotect" | b"pkey_mprotect" => Self::ChangesProtection,
            b"memset" | b"bzero" | b"fread" => accesses(0, 0b1),
            b"bcopy" => accesses(0b1, 0b10),
            b"read" | b"pread" | b"pread64" => accesses(0, 0b10),
            b"strcmp" | b"strncmp" | b"memcmp" | b"bcmp" | b"memcmpeq" | b"CRYPTO_memcmp" => {
                accesses(0b11, 0)
            }
            b"strlen" | b"strnlen" | b"strchr" | b"strstr" | b"puts" | b"fputs" | b"memchr"
            | b"memrchr" | b"memmem" | b"fwrite" | b"fwrite_unlocked" | b"MD5" | b"SHA1"
            | b"SHA256" | b"SHA512" | b"EVP_Digest" | b"XXH32" | b"XXH64" | b"XXH3_64bits"
            | b"lzma_crc32" | b"lzma_crc64" => accesses(0b1, 0),
            b"write" | b"send" | b"crc32" | b"crc32_z" | b"adler32" | b"adler32_z" => {
                accesses(0b10, 0)
            }
            // A program can patch itself through /proc/self/mem, where the offset is an address.
            b"pwrite" | b"pwrite64" => accesses(0b10, 0b1000),
            b"HMAC" => accesses(0b1000, 0),
            // Hash functions that take their input in pieces.
            name if name.ends_with(b"Update") || name.ends_with(b"_update") => accesses(0b10, 0),
            name if name.ends_with(b"printf") => Self::Prints,
            b"abort"
            | b"exit"
            | b"_exit"
            | b"_Exit"
            | b"quick_exit"
            | b"pthread_exit"
            | b"err"
            | b"errx"
            | b"verr"
            | b"verrx"
            | b"assert_fail"
            | b"stack_chk_fail"
            | b"chk_fail"
            | b"longjmp"
            | b"_longjmp"
            | b"siglongjmp"
            | b"cxa_throw"
            | b"cxa_rethrow"
            | b"cxa_bad_cast"
            | b"cxa_bad_typeid"
            | b"cxa_throw_bad_array_new_length"
            | b"_ZSt9terminatev"
            | b"_Unwind_Resume" => Self::NeverReturns,
            // `std::__throw_length_error` and its like.
            name if name.starts_with(b"_ZSt")
                && memchr::memmem::find(name, b"__throw_").is_some() =>
            {
                Self::NeverReturns
            }
            _ => Self::Unknown,
        }
    }
}

/// Resolves the targets of calls.
pub(super) struct Callees<'a> {
    input: &'a Input<'a>,
    summaries: &'a Summaries<'a>,
    /// The callee behind each GOT slot and PLT entry, by address. Unknown callees are left out.
    indirections: HashMap<u64, Callee>,
}

impl<'a> Callees<'a> {
    /// Resolves every GOT slot that has a dynamic relocation, and every PLT entry.
    pub(super) fn find(input: &'a Input<'a>, summaries: &'a Summaries<'a>) -> Self {
        let of_slot = |entry: &Rela64<LE>| match stored::relocated_address(input, entry) {
            Some(address) if input.functions.is_code(address) => Callee::Local(address),
            Some(_) => Callee::Unknown,
            None if input.file.relocation_kind(entry) == RelocationKind::IndirectRelative => {
                Callee::LIKE_MEMCPY
            }
            None => {
                let table = &input.dynamic_symbols;
                let symbol = table.symbols.get(entry.r_sym(LE, false) as usize);
                symbol.map_or(Callee::Unknown, |it| Callee::named(table.name(it)))
            }
        };
        let slots = got_relocations(input).into_iter();
        let mut indirections: HashMap<u64, Callee> = slots
            .map(|entry| (entry.r_offset.get(LE), of_slot(entry)))
            .filter(|(_, callee)| *callee != Callee::Unknown)
            .collect();
        let tables = input.file.sections.iter().filter(|it| it.is_executable());
        for table in tables.filter(|it| it.is_plt()) {
            // Entries are 8, 16 or 32 bytes long, depending on the linker.
            for stub in table.range().step_by(8).take(table.data.len() / 8) {
                let slot = input
                    .isa
                    .decoder
                    .slot_behind_stub(input.file.bytes_from(stub), stub);
                if let Some(&callee) = slot.and_then(|slot| indirections.get(&slot)) {
                    indirections.insert(stub, callee);
                }
            }
        }
        Self {
            input,
            summaries,
            indirections,
        }
    }

    /// What a call reaches, given its target or the GOT slot that it goes through.
    pub(super) fn resolve(&self, target: u64) -> Callee {
        match self.input.functions.is_code(target) {
            true => Callee::Local(target),
            false => *self.indirections.get(&target).unwrap_or(&Callee::Unknown),
        }
    }

    /// Whether the code after a call to `target` may run. If not, it is unrelated to the call.
    ///
    /// That a function ends in a call to `target` proves nothing: `error(1, ...)` never returns, and
    /// `error(0, ...)` does. So an import must be known by name, and local code must have no way out.
    pub(super) fn may_return(&self, target: u64) -> bool {
        let address = match self.resolve(target) {
            Callee::Local(address) => address,
            callee => return callee != Callee::NeverReturns,
        };
        let has_way_out = |id: FunctionId| {
            let (code, shape) = (self.summaries.decoded(id), self.summaries.shape(id));
            let mut sites = code.sites.iter().rev();
            let last = sites.clone().find(|it| it.kind != SiteKind::Padding);
            let runs_on = shape.contains(FunctionShape::FALLS_OFF)
                && (self.input.functions[id]
                    .traits
                    .contains(FunctionTraits::GUESSED)
                    || !last.is_some_and(|it| it.is_call()));
            runs_on
                || shape.contains(FunctionShape::IRREGULAR)
                || sites.any(|site| match site.kind {
                    SiteKind::Return | SiteKind::IndirectJump => true,
                    SiteKind::Jump | SiteKind::Branch(_) => {
                        !code.contains(site.target(code.address))
                    }
                    _ => false,
                })
        };
        (self.input.functions.containing(address)).is_none_or(has_way_out)
    }

    /// Each site that names one of the local `functions`, given by address, or one of the `library`
    /// callees. That covers calls, jumps and taken addresses, whether direct or through the PLT or
    /// GOT. Each comes with the function that holds it and the callee that it names.
    pub(super) fn references_to(
        &self,
        functions: &HashSet<u64>,
        library: &[Callee],
    ) -> Vec<(FunctionId, &'a Site, Callee)> {
        let is_wanted = |callee: Callee| match callee {
            Callee::Local(address) => functions.contains(&address),
            _ => library.contains(&callee),
        };
        if functions.is_empty() && library.is_empty() {
            return Vec::new();
        }
        let indirections = self.indirections.iter().filter(|it| is_wanted(*it.1));
        let targets: HashSet<u64> = indirections
            .map(|it| it.0)
            .chain(functions)
            .copied()
            .collect();
        let (Some(&lowest), Some(&highest)) = (targets.iter().min(), targets.iter().max()) else {
            return Vec::new();
        };
        let found = (self.summaries).sites_naming(lowest..highest.saturating_add(1), |it| {
            targets.contains(&it)
        });
        let describe = |(id, index): (FunctionId, usize)| {
            let code = self.summaries.decoded(id);
            let site = &code.sites[index];
            (id, site, self.resolve(site.target(code.address)))
        };
        found.into_iter().map(describe).collect()
    }
}

/// The dynamic relocations that fill the GOT.
pub(super) fn got_relocations<'data>(input: &Input<'data>) -> Vec<&'data Rela64<LE>> {
    let loaded = || input.file.sections.iter().filter(|it| it.is_loaded());
    let tables = loaded().filter(|it| it.name.starts_with(b".got") || it.name == b".igot.plt");
    let tables: Vec<_> = tables.map(Section::range).take(4).collect();
    let is_slot =
        |entry: &&Rela64<LE>| tables.iter().any(|it| it.contains(&entry.r_offset.get(LE)));
    let relocations = input
        .file
        .sections
        .par_iter()
        .filter(|it| it.is_loaded() && it.kind == elf::SHT_RELA);
    let entries = relocations.flat_map(|it| {
        it.records::<Rela64<LE>>()
            .par_iter()
            .with_min_len(RELOCATIONS_PER_TASK)
    });
    entries.filter(is_slot).collect()
}
