//! Replaces the functions by which a program asks the dynamic loader about itself, so that they
//! describe the linked code and not the executable that hosts it. A wrapper that `runtime` adds
//! passes each of them the link's ELF header as an extra, last argument.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::{mem, ptr, slice};

use libc::{Dl_info, Elf64_Ehdr, Elf64_Phdr, dl_phdr_info};

unsafe extern "C" {
    static program_invocation_name: *const c_char;
}

/// A callback of `dl_iterate_phdr`. One that is written in C++ may throw.
type Visitor = unsafe extern "C-unwind" fn(*mut dl_phdr_info, usize, *mut c_void) -> c_int;

/// The address of the replacement for `name`, and how many arguments the original takes.
pub(super) fn replacement(name: &str) -> Option<(u64, usize)> {
    Some(match name {
        "dl_iterate_phdr" => (list_modules as *const () as u64, 2),
        "dladdr" => (describe_address as *const () as u64, 2),
        "getauxval" => (auxiliary_value as *const () as u64, 1),
        _ => return None,
    })
}

/// # Safety
/// `header` must be that of an installed link.
unsafe fn segments<'link>(header: *const Elf64_Ehdr) -> &'link [Elf64_Phdr] {
    // SAFETY: the program headers follow the file header directly.
    unsafe { slice::from_raw_parts(header.add(1).cast(), (*header).e_phnum.into()) }
}

/// Replaces `dl_iterate_phdr`. The dynamic loader lists the executable first, so the link is
/// reported in place of that first entry.
unsafe extern "C-unwind" fn list_modules(
    visit: Visitor,
    data: *mut c_void,
    header: *const Elf64_Ehdr,
) -> c_int {
    type Walk = (Visitor, *mut c_void, Option<*const Elf64_Ehdr>);
    unsafe extern "C-unwind" fn step(
        module: *mut dl_phdr_info,
        size: usize,
        walk: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, and the pointer that it was given below.
        unsafe {
            let (visit, data, header) = &mut *walk.cast::<Walk>();
            let mut module = *module;
            if let Some(header) = header.take() {
                module.dlpi_addr = header as u64;
                module.dlpi_phdr = segments(header).as_ptr();
                module.dlpi_phnum = (*header).e_phnum;
                (module.dlpi_tls_modid, module.dlpi_tls_data) = (0, ptr::null_mut());
            }
            visit(&mut module, size.min(size_of_val(&module)), *data)
        }
    }
    let mut walk: Walk = (visit, data, Some(header));
    // SAFETY: glibc's function lets exceptions through, and the walk outlives the call.
    unsafe {
        let iterate: unsafe extern "C-unwind" fn(Visitor, *mut c_void) -> c_int =
            mem::transmute(libc::dl_iterate_phdr as *const ());
        iterate(step, (&raw mut walk).cast())
    }
}

/// Replaces `dladdr`. An ordinary executable has no dynamic symbols for its own functions, so an
/// address in the link gets a file name but no symbol name.
unsafe extern "C" fn describe_address(
    address: *const c_void,
    info: *mut Dl_info,
    header: *const Elf64_Ehdr,
) -> c_int {
    let offset = (address as u64).wrapping_sub(header as u64);
    let holds = |it: &Elf64_Phdr| offset.wrapping_sub(it.p_vaddr) < it.p_memsz;
    // SAFETY: the program answers for `info`, as it does to `dladdr`.
    unsafe {
        if !segments(header).iter().any(holds) {
            return libc::dladdr(address, info);
        }
        info.write(Dl_info {
            dli_fname: program_invocation_name,
            dli_fbase: header.cast_mut().cast(),
            dli_sname: ptr::null(),
            dli_saddr: ptr::null_mut(),
        });
    }
    1
}

/// Replaces `getauxval`, to answer with the link's program headers.
unsafe extern "C" fn auxiliary_value(kind: c_ulong, header: *const Elf64_Ehdr) -> c_ulong {
    // SAFETY: the header is the link's, and `getauxval` takes any number.
    unsafe {
        match kind {
            libc::AT_PHDR => segments(header).as_ptr() as c_ulong,
            libc::AT_PHNUM => segments(header).len() as c_ulong,
            _ => libc::getauxval(kind),
        }
    }
}
