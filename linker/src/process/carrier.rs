//! Thread-local storage from the C library.
//!
//! Only the dynamic loader can give every thread, present and future, a copy of some variables,
//! and it does so only for a shared library. So a *carrier* is loaded: a library with no code,
//! whose few relocations make the loader write down where the storage is.

use std::io;

use object::elf::{self, FileHeader64, ProgramHeader64, Rela64};
use object::{LittleEndian as LE, bytes_of, bytes_of_slice};

use super::elf::{append, blank, file_header, global_symbol};
use super::host::Library;
use crate::Arch;

const SEGMENTS: usize = 4;
/// The answers follow the headers.
const ANSWERS: u64 =
    (size_of::<FileHeader64<LE>>() + SEGMENTS * size_of::<ProgramHeader64<LE>>()) as u64;

/// What a carrier asks about.
#[derive(Clone, Copy)]
pub(super) enum Subject<'data> {
    /// Storage of its own, with these first values.
    Storage {
        template: &'data [u8],
        alignment: u64,
    },
    /// A variable of the process.
    Variable(&'data str),
    /// Nothing: it only asks for executable stacks, which the loader then gives to every thread.
    ExecutableStack,
}

/// Where a variable, or the start of some storage, is.
#[derive(Clone, Copy, Debug)]
pub(super) struct Location {
    pub(super) module: u64,
    pub(super) offset: u64,
    /// Known only for static storage, which lies at the same distance in every thread.
    pub(super) thread_offset: Option<u64>,
}

/// Loads a carrier. It fails if there is no such variable, or no room for static storage.
#[allow(unsafe_code)]
pub(super) fn load(subject: Subject<'_>, is_static: bool) -> io::Result<(Library, Location)> {
    // SAFETY: the image has no code, and it has a word for each answer.
    let (library, answers) = unsafe {
        let library = Library::load(&image(subject, is_static))?;
        let answers = [0, 8, 16].map(|offset| library.word(ANSWERS + offset));
        (library, answers)
    };
    let [module, offset, thread_offset] = answers;
    let thread_offset = is_static.then_some(thread_offset);
    Ok((
        library,
        Location {
            module,
            offset,
            thread_offset,
        },
    ))
}

/// One writable segment holds the whole file, so offsets are addresses.
fn image(subject: Subject<'_>, is_static: bool) -> Vec<u8> {
    // Symbol 0 stands for the library's own storage.
    let (name, symbol, template, alignment) = match subject {
        Subject::Storage {
            template,
            alignment,
        } => ("", 0, template, alignment),
        Subject::Variable(name) => (name, 1, &[][..], 1),
        Subject::ExecutableStack => ("", 0, &[0][..], 1),
    };
    let host = Arch::host_support();
    let types = host.dynamic_relocation_types();
    let questions = [
        types.tls_module,
        types.tls_module_offset,
        types.tls_thread_offset,
    ];
    let relocations = questions.iter().zip(0..).take(2 + usize::from(is_static));
    let relocations = Vec::from_iter(relocations.map(|(&kind, index)| {
        let mut relocation: Rela64<LE> = blank();
        relocation.r_offset.set(LE, ANSWERS + 8 * index);
        relocation.set_r_info(LE, false, symbol, kind);
        relocation
    }));
    let (strings, symbols) = (
        format!("\0{name}\0"),
        [blank(), global_symbol(1, elf::STT_TLS)],
    );

    let mut image = vec![0; ANSWERS as usize + 8 * questions.len()];
    let tags = [
        (elf::DT_STRTAB, append(&mut image, 1, strings.as_bytes())),
        (elf::DT_STRSZ, strings.len() as u64),
        (
            elf::DT_SYMTAB,
            append(&mut image, 8, bytes_of_slice(&symbols)),
        ),
        (elf::DT_SYMENT, size_of_val(&symbols[0]) as u64),
        (
            elf::DT_RELA,
            append(&mut image, 8, bytes_of_slice(&relocations)),
        ),
        (elf::DT_RELASZ, size_of_val(&relocations[..]) as u64),
        (elf::DT_RELAENT, size_of_val(&relocations[0]) as u64),
        (elf::DT_NULL, 0),
    ];
    let tags = tags.map(|(tag, value)| [tag.0.to_le_bytes(), value.to_le_bytes()]);
    let tags = tags.as_flattened().as_flattened();
    let dynamic = append(&mut image, 8, tags);
    let storage = append(&mut image, alignment, template);

    let mut segments: [_; SEGMENTS] = [
        segment(elf::PT_LOAD, 0, image.len(), host.page_size()),
        segment(elf::PT_DYNAMIC, dynamic, tags.len(), 8),
        segment(elf::PT_TLS, storage, template.len(), alignment),
        // Without it, the loader would make every stack executable.
        segment(elf::PT_GNU_STACK, 0, 0, 16),
    ];
    if matches!(subject, Subject::ExecutableStack) {
        (segments[SEGMENTS - 1].p_flags).set(LE, elf::PF_R | elf::PF_W | elf::PF_X);
    }
    let mut header = file_header(elf::ET_DYN);
    header.e_phoff.set(LE, size_of_val(&header) as u64);
    header.e_phnum.set(LE, SEGMENTS as u16);
    image[..ANSWERS as usize]
        .copy_from_slice(&[bytes_of(&header), bytes_of_slice(&segments)].concat());
    image
}

fn segment(
    kind: elf::ProgramType,
    offset: u64,
    size: usize,
    alignment: u64,
) -> ProgramHeader64<LE> {
    let mut segment: ProgramHeader64<LE> = blank();
    segment.p_type.set(LE, kind);
    segment.p_flags.set(LE, elf::PF_R | elf::PF_W);
    segment.p_offset.set(LE, offset);
    segment.p_vaddr.set(LE, offset);
    segment.p_filesz.set(LE, size as u64);
    segment.p_memsz.set(LE, size as u64);
    segment.p_align.set(LE, alignment);
    segment
}
