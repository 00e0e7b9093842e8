//! Calls into linked code: starting a link, running a program, and stopping a link.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{mem, ptr};

use super::dynamic_loader;
use crate::Arch;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
    static mut program_invocation_name: *mut c_char;
    static mut program_invocation_short_name: *mut c_char;
    fn __cxa_atexit(
        function: *const c_void,
        argument: *const c_void,
        handle: *const c_void,
    ) -> c_int;
    fn __cxa_finalize(handle: *const c_void);
    fn __register_frame(table: *const c_void);
    fn __deregister_frame(table: *const c_void);
}

/// LLVM's libunwind has its own list of `.eh_frame` sections. These functions update it, if the
/// process has them.
const LLVM_REGISTER: &str = "__unw_add_dynamic_eh_frame_section";
const LLVM_DEREGISTER: &str = "__unw_remove_dynamic_eh_frame_section";

/// Whether the process was started with `SIGPIPE` ignored. Rust's runtime always ignores the signal
/// before `main`, so the constructor below records the inherited state first.
static INHERITED_IGNORING: AtomicBool = AtomicBool::new(false);
#[used]
#[unsafe(link_section = ".init_array")]
static LOOK_AT_SIGPIPE: extern "C" fn() = {
    extern "C" fn look() {
        // SAFETY: zeros are a valid `sigaction`, and without a new action the call changes nothing.
        let action = unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(libc::SIGPIPE, ptr::null(), &mut action);
            action
        };
        INHERITED_IGNORING.store(action.sa_sigaction == libc::SIG_IGN, Relaxed);
    }
    look
};

/// The arguments of a program. Code may keep pointers to them, so they are never freed.
#[derive(Clone, Copy, Debug)]
pub struct Main {
    count: c_int,
    arguments: *mut *mut c_char,
}

impl Main {
    /// The first argument is the program's name.
    pub fn new(arguments: impl IntoIterator<Item = CString>) -> Self {
        let pointers = arguments.into_iter().map(CString::into_raw);
        let pointers = Vec::from_iter(pointers.chain([ptr::null_mut()])).leak();
        Self {
            count: pointers.len() as c_int - 1,
            arguments: pointers.as_mut_ptr(),
        }
    }

    /// Calls `int function(int argc, char **argv, char **envp)`.
    ///
    /// # Safety
    /// `function` must be such a function, and sound to call.
    pub unsafe fn call(self, function: u64) -> i32 {
        let call = Arch::host_support().main_caller();
        // SAFETY: the caller answers for the function, and the arguments live for ever.
        unsafe { call(self.count, self.arguments, environ, function) }
    }

    /// Puts the process in the state in which a C program starts: it sets the program's name,
    /// undoes what Rust's runtime did to signals, and clears `errno`.
    ///
    /// # Safety
    /// No other thread may be using the program's name.
    pub unsafe fn take_over_process(self) {
        // SAFETY: the name lives for ever, and the caller answers for other threads.
        unsafe {
            for signal in [libc::SIGPIPE, libc::SIGSEGV, libc::SIGBUS] {
                libc::signal(signal, libc::SIG_DFL);
            }
            if INHERITED_IGNORING.load(Relaxed) {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
            }
            let no_stack = libc::stack_t {
                ss_sp: ptr::null_mut(),
                ss_flags: libc::SS_DISABLE,
                ss_size: 0,
            };
            libc::sigaltstack(&no_stack, ptr::null_mut());
            *libc::__errno_location() = 0;
            let name = *self.arguments;
            if !name.is_null() {
                let slash = libc::strrchr(name, b'/'.into());
                program_invocation_name = name;
                program_invocation_short_name = if slash.is_null() { name } else { slash.add(1) };
            }
        }
    }
}

/// What starting and stopping a link involves, as addresses in its memory.
pub(super) struct Lifecycle {
    /// `__dso_handle`, under which the C library files the exit handlers of this link.
    pub(super) handle: u64,
    /// The start of `.eh_frame`, unless it is empty.
    pub(super) frames: Option<u64>,
    pub(super) indirect_slots: Option<Range<u64>>,
    pub(super) constructors: Vec<u64>,
    pub(super) destructors: Vec<u64>,
}

impl Lifecycle {
    /// # Safety
    /// The link must be installed, sound to run, and not started yet.
    pub(super) unsafe fn start(&self, main: Main) {
        // SAFETY: the addresses are the link's own, and the caller answers for its code.
        unsafe {
            if let Some(frames) = self.frames {
                __register_frame(frames as *const _);
                tell_llvm_unwinder(LLVM_REGISTER, frames);
            }
            let slots = self
                .indirect_slots
                .clone()
                .into_iter()
                .flat_map(|it| it.step_by(8));
            for slot in slots.map(|it| it as *mut u64) {
                *slot = Arch::host_support().call_ifunc_resolver(*slot);
            }
            // Exit handlers run in reverse order of registration, so the destructors run after
            // every handler that the link's code will register.
            for &destructor in self.destructors.iter().rev() {
                __cxa_atexit(destructor as *const _, ptr::null(), self.handle as *const _);
            }
            for &constructor in &self.constructors {
                main.call(constructor);
            }
        }
    }

    /// Runs the link's `atexit` handlers and destructors.
    ///
    /// # Safety
    /// The link must be started.
    pub(super) unsafe fn finalise(&self) {
        // SAFETY: whoever started the link answered for its code.
        unsafe { __cxa_finalize(self.handle as *const _) }
    }

    /// # Safety
    /// The link must be started, and none of its code may run again.
    pub(super) unsafe fn forget_frames(&self) {
        if let Some(frames) = self.frames {
            // SAFETY: `start` registered the table.
            unsafe {
                tell_llvm_unwinder(LLVM_DEREGISTER, frames);
                __deregister_frame(frames as *const _);
            }
        }
    }
}

unsafe fn tell_llvm_unwinder(function: &str, frames: u64) {
    if let Some(function) = dynamic_loader::address_of(function) {
        // SAFETY: both functions take the address of a table.
        unsafe { mem::transmute::<u64, extern "C" fn(u64)>(function)(frames) }
    }
}
