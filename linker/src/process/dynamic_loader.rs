//! The dynamic loader of this process.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The address of a function or variable of the process. `NAME@VERSION` asks for that version.
pub(super) fn address_of(name: &str) -> Option<u64> {
    look_up(libc::RTLD_DEFAULT, name)
}

fn look_up(scope: *mut c_void, name: &str) -> Option<u64> {
    let (name, version) = name.split_once('@').unwrap_or((name, ""));
    let (name, version) = (CString::new(name).ok()?, CString::new(version).ok()?);
    // SAFETY: both strings outlive the call, and the scope is the default or an open library.
    let address = unsafe {
        match version.is_empty() {
            true => libc::dlsym(scope, name.as_ptr()),
            false => libc::dlvsym(scope, name.as_ptr(), version.as_ptr()),
        }
    };
    if address.is_null() {
        // Clears the error, which the linked program would otherwise get from its own call of
        // `dlerror`.
        last_error();
    }
    (!address.is_null()).then_some(address as u64)
}

fn last_error() -> io::Error {
    // SAFETY: the message, if there is one, is valid until this thread next calls the loader.
    let message = unsafe {
        libc::dlerror()
            .as_ref()
            .map(|start| CStr::from_ptr(std::ptr::from_ref(start)))
    };
    io::Error::other(message.unwrap_or_default().to_string_lossy())
}

/// # Safety
/// The library's constructors run.
pub(super) unsafe fn open(path: &Path, scope: i32) -> io::Result<LibraryHandle> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the string outlives the call, and the caller answers for the library.
    let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | scope) };
    if handle.is_null() {
        Err(last_error())
    } else {
        Ok(LibraryHandle(handle as usize))
    }
}

/// An open library.
#[derive(Clone, Copy)]
pub(super) struct LibraryHandle(usize);

/// The start of the loader's record of a library, as `<link.h>` has it.
#[repr(C)]
struct LinkMap {
    bias: u64,
    name: *const c_char,
}

impl LibraryHandle {
    /// The address of `name` in this library, or else in one that it needs.
    pub(super) fn address_of(self, name: &str) -> Option<u64> {
        look_up(self.0 as *mut _, name)
    }

    /// The path at which the dynamic loader found the library.
    pub(super) fn path(self) -> PathBuf {
        // SAFETY: a link map has a name, which lives as long as the library.
        unsafe { path_of(self.map().name) }
    }

    fn map(self) -> LinkMap {
        let mut map: *const LinkMap = std::ptr::null();
        // SAFETY: the handle is open, so the request gives its link map.
        unsafe {
            libc::dlinfo(
                self.0 as *mut _,
                libc::RTLD_DI_LINKMAP,
                (&raw mut map).cast(),
            );
            map.read()
        }
    }
}

/// # Safety
/// `name` must be a C string.
unsafe fn path_of(name: *const c_char) -> PathBuf {
    // SAFETY: the caller answers for the string.
    OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()).into()
}

/// The paths of all files that the dynamic loader has loaded. The executable's is empty.
pub(super) fn library_paths() -> Vec<PathBuf> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and the pointer that it was given below.
        unsafe { (*paths.cast::<Vec<PathBuf>>()).push(path_of((*info).dlpi_name)) };
        0
    }
    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: the list outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut paths).cast()) };
    paths
}

/// A shared library that exists only in memory.
pub(super) struct InMemoryLibrary {
    handle: LibraryHandle,
    /// The dynamic loader identifies a library by its path, which here ends in the descriptor's
    /// number. If the number were reused, `dlopen` would return this library in place of the new
    /// one.
    _file: File,
}

impl InMemoryLibrary {
    /// # Safety
    /// `image` must be a sound library.
    pub(super) unsafe fn load(image: &[u8]) -> io::Result<Self> {
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"relace-tls".as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let mut file = unsafe { File::from_raw_fd(descriptor) };
        file.write_all(image)?;
        // `/proc/self` is resolved here because a debugger opens the path too, and would find its
        // own descriptors.
        let path = fs::canonicalize("/proc/self")?.join(format!("fd/{}", file.as_raw_fd()));
        // SAFETY: the caller answers for the image.
        let handle = unsafe { open(&path, libc::RTLD_LOCAL) }?;
        Ok(Self {
            handle,
            _file: file,
        })
    }

    /// # Safety
    /// The library must have an aligned word at `address`.
    pub(super) unsafe fn word(&self, address: u64) -> u64 {
        // SAFETY: the caller answers for the address.
        unsafe { *((self.handle.map().bias + address) as *const u64) }
    }
}

impl Drop for InMemoryLibrary {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and is not used again.
        unsafe { libc::dlclose(self.handle.0 as *mut _) };
    }
}
