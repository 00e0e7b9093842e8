//! The start-up routine of an instrumented binary. It maps the counter file over the pages that
//! hold the counters, so that each count goes straight to the file. Nothing has to run at exit, and
//! a process that is killed still leaves a profile.
//!
//! ```text
//! stop in a setuid or setgid process, or if the file would exceed RLIMIT_FSIZE
//! NAME = the environment variable, or else the built-in name
//! for path in NAME, NAME.0.fdata, NAME.1.fdata, ...         the name's series
//!     open or create it; go on to the next if it is a link or another user's
//!     lock it; go on to the next if another process keeps it locked
//!     go on to the next if it has other content; fill it if it is empty       (`content`)
//!     start the process that clears old counts, if one is wanted              (`window`)
//!     map it over the counters, and stop                                      (`content`)
//! ```
//!
//! With a file for each process, the series starts at `NAME.0.fdata`. After any failure the
//! counters stay in private memory, and the program runs as usual.
//!
//! Each method of [`MappingRoutine`] appends one step, and at run time execution falls from one
//! step into the next. The steps share the stack frame and the registers that are named below.

mod content;
mod window;

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use relace_linker::Batch;

use super::{RoutineAssembler, SAVED, syscall};
use crate::formats::counter_file::header;
use crate::isa::{COUNTER_FILE_NAME_LIMIT, CounterFile, Environment};

const PR_GET_DUMPABLE: u32 = 3;
const RLIMIT_FSIZE: u32 = 1;
/// `O_RDWR | O_CREAT | O_NOCTTY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC`
const OPEN_FLAGS: u32 = 0o2 | 0o100 | 0o400 | 0o4000 | 0o400_000 | 0o2_000_000;
const LOCK_EXCLUSIVE_OR_FAIL: u32 = 2 | 4;
const UNLOCK: u32 = 8;
/// `EWOULDBLOCK` and `ENAMETOOLONG`, as system calls return them.
const WOULD_BLOCK: i32 = -11;
const NAME_TOO_LONG: i32 = -36;
/// `O_PATH | O_NOFOLLOW | O_CLOEXEC`, which tests that a file exists and needs no right to it.
const PROBE_FLAGS: u32 = 0o10_000_000 | 0o400_000 | 0o2_000_000;
/// Offsets in `struct stat`.
const STAT_MODE: i32 = 24;
const STAT_OWNER: i32 = 28;
const STAT_SIZE: i32 = 48;

const NAME_LIMIT: i32 = COUNTER_FILE_NAME_LIMIT as i32;
/// How many numbered names are tried.
const SERIES_LIMIT: i32 = 10_000;
/// A name is given up after this many files of its series could not be created.
const FAILED_OPEN_LIMIT: i32 = 16;
/// How many times to sleep for a millisecond while another process sets up a shared file.
const WAIT_LIMIT: i32 = 2000;

/// The offsets in the stack frame: a buffer for system calls, four 32-bit variables, and the path.
const BUFFER: i32 = 0;
const FAILED_OPENS: i32 = 160;
const WAITS: i32 = 164;
/// The process's user id, which must own the file.
const OWNER: i32 = 168;
/// Not zero if this process filled the file.
const IS_NEW: i32 = 172;
const PATH: i32 = 176;
const FRAME: i32 = PATH + NAME_LIMIT + 32;

/// The address of the binary's own copy of the header that the file starts with.
const HEADER: AsmRegister64 = rbx;
/// The descriptor of the open file.
const FILE: AsmRegister64 = rbp;
/// The end of the name within the path, where the suffix `.N.fdata` goes.
const NAME_END: AsmRegister64 = r12;
/// The N of that suffix. -1 stands for the bare name.
const SERIES_NUMBER: AsmRegister64 = r13;
/// The address of the pages that the program counts into.
const COUNTERS: AsmRegister64 = r14;
/// The address of the file's counters while they are mapped elsewhere.
const MAPPING: AsmRegister64 = r15;

/// The routine while it is assembled, with the labels that several steps jump to.
struct MappingRoutine<'a> {
    asm: RoutineAssembler,
    settings: &'a CounterFile<'a>,
    /// Leaves the routine. No file may be open.
    done: CodeLabel,
    /// Closes the file and leaves the routine.
    close_and_stop: CodeLabel,
    /// Closes the file and tries the next name of the series.
    close_and_go_on: CodeLabel,
    /// Tries the next name of the series.
    next_name: CodeLabel,
    /// Starts on the series of the name at `rsi`.
    take_name: CodeLabel,
}

pub(in crate::isa::x86_64) fn map_counters(
    settings: &CounterFile,
    batch: &mut Batch,
) -> Result<(), IcedError> {
    let mut asm = RoutineAssembler::new()?;
    let [
        done,
        close_and_stop,
        close_and_go_on,
        next_name,
        take_name,
        mut variable,
        mut name,
        mut fallback_name,
    ] = asm.create_labels();
    let mut routine = MappingRoutine {
        asm,
        settings,
        done,
        close_and_stop,
        close_and_go_on,
        next_name,
        take_name,
    };
    routine.enter()?;
    routine.check_process(name)?;
    routine.choose_name(variable, name)?;
    routine.open_next(fallback_name)?;
    routine.lock()?;
    routine.check_content()?;
    routine.map()?;
    routine.leave()?;
    // The strings follow the code.
    let mut asm = routine.asm;
    asm.place(&mut variable)?;
    asm.db(format!("{}=", settings.variable).as_bytes())?;
    asm.place(&mut fallback_name)?;
    asm.db(&[settings.fallback_name.unwrap_or_default(), &[0]].concat())?;
    asm.place(&mut name)?;
    asm.db(&[settings.name, &[0]].concat())?;
    asm.finish(batch, name).map(drop)
}

impl MappingRoutine<'_> {
    /// Makes the system call `number` with the open file as its first argument.
    fn call_on_file(&mut self, number: u32) -> Result<(), IcedError> {
        self.asm.mov(rdi, FILE)?;
        self.asm.system_call(number)
    }

    /// Sets up the frame, and leaves the address of the environment, or zero, in `rdx`.
    fn enter(&mut self) -> Result<(), IcedError> {
        self.asm.save_registers()?;
        let asm = &mut self.asm;
        match self.settings.environment {
            Environment::OnStack => {
                // Above the saved registers lie `argc`, the arguments, a null pointer, and the
                // environment.
                let arguments = 8 * SAVED.len() as i32;
                asm.mov(rax, ptr(rsp + arguments))?;
                asm.lea(rdx, ptr(rsp + rax * 8 + (arguments + 16)))?;
            }
            Environment::ThirdArgument => {}
            Environment::Unavailable => asm.xor(edx, edx)?,
        }
        asm.sub(rsp, FRAME)?;
        // This clears `WAITS` too.
        asm.mov(qword_ptr(rsp + FAILED_OPENS), 0)?;
        self.asm.load_address(HEADER, self.settings.header)?;
        self.asm.load_address(COUNTERS, self.settings.counters)
    }

    /// Copies the value of the environment variable to the path, or the built-in name if the
    /// variable is unset or empty. `rdx` holds the environment.
    fn choose_name(&mut self, variable: CodeLabel, name: CodeLabel) -> Result<(), IcedError> {
        let asm = &mut self.asm;
        let mut built_in = asm.create_label();
        asm.test(rdx, rdx)?;
        asm.jz(built_in)?;
        let next_variable = asm.label_here()?;
        asm.mov(rsi, ptr(rdx))?;
        asm.add(rdx, 8)?;
        asm.test(rsi, rsi)?;
        asm.jz(built_in)?;
        asm.lea(rdi, ptr(variable))?;
        asm.mov(ecx, self.settings.variable.len() as u32 + 1)?;
        asm.repe().cmpsb()?;
        asm.jne(next_variable)?;
        asm.cmp(byte_ptr(rsi), 0)?;
        asm.jne(self.take_name)?;
        asm.place(&mut built_in)?;
        asm.lea(rsi, ptr(name))?;
        asm.place(&mut self.take_name)?;
        let before_first: i64 = if self.settings.file_per_process {
            -1
        } else {
            -2
        };
        asm.mov(SERIES_NUMBER, before_first)?;
        asm.xor(ecx, ecx)?;
        let next_byte = asm.label_here()?;
        asm.cmp(ecx, NAME_LIMIT)?;
        asm.ja(self.done)?;
        asm.mov(al, ptr(rsi + rcx))?;
        asm.lea(NAME_END, ptr(rsp + rcx + PATH))?;
        asm.mov(ptr(NAME_END), al)?;
        asm.inc(ecx)?;
        asm.test(al, al)?;
        asm.jnz(next_byte)
    }

    /// Stops in a setuid or setgid process, and in one that `SIGXFSZ` would kill for writing the
    /// file. `rdx` holds the environment, and becomes zero if that cannot be trusted.
    fn check_process(&mut self, name: CodeLabel) -> Result<(), IcedError> {
        let mut trusted = self.asm.create_label();
        for (real, effective) in [
            (syscall::GETGID, syscall::GETEGID),
            (syscall::GETUID, syscall::GETEUID),
        ] {
            self.asm.system_call(real)?;
            self.asm.mov(ptr(rsp + OWNER), eax)?;
            self.asm.system_call(effective)?;
            self.asm.cmp(ptr(rsp + OWNER), eax)?;
            self.asm.jne(self.done)?;
        }
        // File capabilities leave the ids alone, but make the process not dumpable (0 or 2). So
        // does a daemon that changed its user before it loaded this library. Such a process may
        // count, but only into a path that whoever started it cannot influence: the built-in name,
        // if that is absolute.
        self.asm.mov(edi, PR_GET_DUMPABLE)?;
        self.asm.system_call(syscall::PRCTL)?;
        self.asm.test(eax, !2)?;
        self.asm.jnz(trusted)?;
        self.asm.xor(edx, edx)?;
        self.asm.cmp(byte_ptr(name), u32::from(b'/'))?;
        self.asm.jne(self.done)?;
        self.asm.place(&mut trusted)?;
        self.asm.mov(edi, RLIMIT_FSIZE)?;
        self.asm.lea(rsi, ptr(rsp + BUFFER))?;
        self.asm.system_call(syscall::GETRLIMIT)?;
        self.asm.test(eax, eax)?;
        self.asm.jnz(self.done)?;
        self.asm.mov(rax, ptr(rsp + BUFFER))?;
        self.asm.cmp(rax, ptr(HEADER + header::FILE_SIZE))?;
        self.asm.jb(self.done)
    }

    /// Opens the next name of the series that is a regular file of this user. Anything that opens
    /// but is no regular file, such as `/dev/null`, stops the routine.
    fn open_next(&mut self, fallback_name: CodeLabel) -> Result<(), IcedError> {
        let [mut named, mut opened] = self.asm.create_labels();
        self.asm.place(&mut self.next_name)?;
        self.asm.inc(SERIES_NUMBER)?;
        self.asm.js(named)?;
        self.asm.cmp(SERIES_NUMBER, SERIES_LIMIT)?;
        self.asm.jae(self.done)?;
        self.write_suffix()?;
        self.asm.place(&mut named)?;
        self.asm.lea(rdi, ptr(rsp + PATH))?;
        self.asm.mov(esi, OPEN_FLAGS)?;
        self.asm.mov(edx, 0o644)?;
        self.asm.system_call(syscall::OPEN)?;
        self.asm.mov(FILE, rax)?;
        self.asm.test(rax, rax)?;
        self.asm.jns(opened)?;
        self.handle_open_failure()?;
        self.asm.inc(dword_ptr(rsp + FAILED_OPENS))?;
        self.asm
            .cmp(dword_ptr(rsp + FAILED_OPENS), FAILED_OPEN_LIMIT)?;
        self.asm.jb(self.next_name)?;
        if self.settings.fallback_name.is_some() {
            self.asm.lea(rsi, ptr(fallback_name))?;
            self.asm.je(self.take_name)?;
            self.asm
                .cmp(dword_ptr(rsp + FAILED_OPENS), 2 * FAILED_OPEN_LIMIT)?;
            self.asm.jb(self.next_name)?;
        }
        self.asm.jmp(self.done)?;
        self.asm.place(&mut self.close_and_go_on)?;
        self.call_on_file(syscall::CLOSE)?;
        self.asm.jmp(self.next_name)?;
        self.asm.place(&mut opened)?;
        self.read_status()?;
        let asm = &mut self.asm;
        asm.mov(eax, ptr(rsp + (BUFFER + STAT_MODE)))?;
        // `S_IFMT` and `S_IFREG`.
        asm.and(eax, 0o170_000)?;
        asm.cmp(eax, 0o100_000)?;
        asm.jne(self.close_and_stop)?;
        asm.mov(eax, ptr(rsp + (BUFFER + STAT_OWNER)))?;
        asm.cmp(eax, ptr(rsp + OWNER))?;
        asm.jne(self.close_and_go_on)
    }

    /// Follows a failed `open`. If the name was too long, tries it again with one byte less. If the
    /// file exists, goes on to the next name. Otherwise falls through, to count a failure.
    fn handle_open_failure(&mut self) -> Result<(), IcedError> {
        let [mut probe, mut failed] = self.asm.create_labels();
        let asm = &mut self.asm;
        asm.cmp(eax, NAME_TOO_LONG)?;
        asm.jne(probe)?;
        // The file name gives up its last byte to the suffix, as long as it has more than one.
        asm.lea(rax, ptr(rsp + (PATH + 1)))?;
        asm.cmp(NAME_END, rax)?;
        asm.jbe(failed)?;
        asm.cmp(byte_ptr(NAME_END - 2), u32::from(b'/'))?;
        asm.je(failed)?;
        asm.cmp(byte_ptr(NAME_END - 1), u32::from(b'/'))?;
        asm.je(failed)?;
        asm.test(SERIES_NUMBER, SERIES_NUMBER)?;
        asm.js(failed)?;
        asm.dec(NAME_END)?;
        asm.dec(SERIES_NUMBER)?;
        asm.jmp(self.next_name)?;
        // Other users may own any number of the series' files, which must not count as failures.
        self.asm.place(&mut probe)?;
        self.asm.mov(esi, PROBE_FLAGS)?;
        self.asm.system_call(syscall::OPEN)?;
        self.asm.mov(FILE, rax)?;
        self.asm.test(rax, rax)?;
        self.asm.jns(self.close_and_go_on)?;
        self.asm.place(&mut failed)
    }

    /// Reads the file's `struct stat` into the buffer.
    fn read_status(&mut self) -> Result<(), IcedError> {
        self.asm.lea(rsi, ptr(rsp + BUFFER))?;
        self.call_on_file(syscall::FSTAT)?;
        self.asm.test(eax, eax)?;
        self.asm.jnz(self.close_and_stop)
    }

    /// Writes `.N.fdata` after the name. The digits come out lowest first, so they are reversed on
    /// the stack.
    fn write_suffix(&mut self) -> Result<(), IcedError> {
        let asm = &mut self.asm;
        asm.mov(rax, SERIES_NUMBER)?;
        asm.mov(ecx, 10)?;
        asm.push(0)?;
        let next_digit = asm.label_here()?;
        asm.xor(edx, edx)?;
        asm.div(ecx)?;
        asm.add(edx, u32::from(b'0'))?;
        asm.push(rdx)?;
        asm.test(eax, eax)?;
        asm.jnz(next_digit)?;
        asm.mov(rdi, NAME_END)?;
        asm.mov(eax, u32::from(b'.'))?;
        let next_character = asm.label_here()?;
        asm.stosb()?;
        asm.pop(rax)?;
        asm.test(eax, eax)?;
        asm.jnz(next_character)?;
        asm.mov(rax, u64::from_le_bytes(*b".fdata\0\0"))?;
        asm.mov(ptr(rdi), rax)
    }

    /// Takes an exclusive lock, or goes on to the next name. A file for one process stays locked as
    /// long as it is mapped. A shared file is locked only while it is set up, so that lock is worth
    /// waiting for.
    fn lock(&mut self) -> Result<(), IcedError> {
        let mut locked = self.asm.create_label();
        let attempt = self.asm.label_here()?;
        self.asm.mov(esi, LOCK_EXCLUSIVE_OR_FAIL)?;
        self.call_on_file(syscall::FLOCK)?;
        // A file system without locks is no reason to lose the profile.
        self.asm.cmp(eax, WOULD_BLOCK)?;
        self.asm.jne(locked)?;
        if !self.settings.file_per_process {
            self.asm.mov(qword_ptr(rsp + BUFFER), 0)?;
            self.asm.mov(qword_ptr(rsp + (BUFFER + 8)), 1_000_000)?;
            self.asm.lea(rdi, ptr(rsp + BUFFER))?;
            self.asm.xor(esi, esi)?;
            self.asm.system_call(syscall::NANOSLEEP)?;
            self.asm.inc(dword_ptr(rsp + WAITS))?;
            self.asm.cmp(dword_ptr(rsp + WAITS), WAIT_LIMIT)?;
            self.asm.jb(attempt)?;
        }
        self.asm.jmp(self.close_and_go_on)?;
        self.asm.place(&mut locked)
    }

    fn leave(&mut self) -> Result<(), IcedError> {
        self.asm.place(&mut self.close_and_stop)?;
        self.call_on_file(syscall::CLOSE)?;
        self.asm.place(&mut self.done)?;
        self.asm.add(rsp, FRAME)?;
        self.asm.restore_and_leave(self.settings.continues_at)
    }
}
