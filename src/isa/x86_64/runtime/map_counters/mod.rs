//! Maps the counter file over the counter pages, by raw Linux system calls.
//!
//! On any failure the private pages stay and the program runs on.

mod content;
mod window;

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use relace_linker::Batch;

use super::{Routine, SAVED, call};
use crate::formats::counter_file::header;
use crate::isa::routines::CounterFile;
use crate::isa::{COUNTER_FILE_NAME_LIMIT, Environment};

const PR_GET_DUMPABLE: u32 = 3;
const RLIMIT_FSIZE: u32 = 1;
/// `O_RDWR | O_CREAT | O_NOCTTY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC`
const OPEN_FLAGS: u32 = 0o2 | 0o100 | 0o400 | 0o4000 | 0o400_000 | 0o2_000_000;
const LOCK_EXCLUSIVE_OR_FAIL: u32 = 2 | 4;
const UNLOCK: u32 = 8;
const WOULD_BLOCK: i32 = -11;
const NAME_TOO_LONG: i32 = -36;
/// `O_PATH | O_NOFOLLOW | O_CLOEXEC`, which takes no right to the file.
const PROBE_FLAGS: u32 = 0o10_000_000 | 0o400_000 | 0o2_000_000;
/// Offsets in `struct stat`.
const STAT_MODE: i32 = 24;
const STAT_OWNER: i32 = 28;
const STAT_SIZE: i32 = 48;

const NAME_LIMIT: i32 = COUNTER_FILE_NAME_LIMIT as i32;
const POOL_LIMIT: i32 = 10_000;
const FAILED_OPEN_LIMIT: i32 = 16;
/// Milliseconds to wait while another process sets up a shared file.
const PATIENCE: i32 = 2000;

/// The frame: scratch space for system calls, a few variables, and the path.
const SCRATCH: i32 = 0;
const FAILED_OPENS: i32 = 160;
const WAITS: i32 = 164;
const OWNER: i32 = 168;
const IS_NEW: i32 = 172;
const PATH: i32 = 176;
const FRAME: i32 = PATH + NAME_LIMIT + 32;

/// The header that the file starts with, in our own memory.
const HEADER: AsmRegister64 = rbx;
const FILE: AsmRegister64 = rbp;
/// The end of the name within the path.
const NAME_END: AsmRegister64 = r12;
/// The position in the pool; -1 stands for the bare name.
const NUMBER: AsmRegister64 = r13;
const COUNTERS: AsmRegister64 = r14;
const MAPPING: AsmRegister64 = r15;

struct MappingRoutine<'a> {
    it: Routine,
    settings: &'a CounterFile<'a>,
    done: CodeLabel,
    close_and_stop: CodeLabel,
    close_and_go_on: CodeLabel,
    next_name: CodeLabel,
    /// Starts on the pool of the name at `rsi`.
    take_name: CodeLabel,
}

pub(crate) fn map_counters(settings: &CounterFile, batch: &mut Batch) -> Result<(), IcedError> {
    let mut it = Routine::new()?;
    let [
        done,
        close_and_stop,
        close_and_go_on,
        next_name,
        take_name,
        mut variable,
        mut name,
        mut fallback_name,
    ] = [(); 8].map(|()| it.code.create_label());
    let mut writer = MappingRoutine {
        it,
        settings,
        done,
        close_and_stop,
        close_and_go_on,
        next_name,
        take_name,
    };
    writer.enter()?;
    writer.check_process(name)?;
    writer.choose_name(variable, name)?;
    writer.open_next(fallback_name)?;
    writer.lock()?;
    writer.check_content()?;
    writer.map()?;
    writer.leave()?;
    let mut it = writer.it;
    it.place(&mut variable)?;
    it.code.db(format!("{}=", settings.variable).as_bytes())?;
    it.place(&mut fallback_name)?;
    (it.code).db(&[settings.fallback_name.unwrap_or_default(), &[0]].concat())?;
    it.place(&mut name)?;
    it.code.db(&[settings.name, &[0]].concat())?;
    it.finish(batch, name).map(drop)
}

impl MappingRoutine<'_> {
    fn on_file(&mut self, number: u32) -> Result<(), IcedError> {
        self.it.code.mov(rdi, FILE)?;
        self.it.system_call(number)
    }

    fn enter(&mut self) -> Result<(), IcedError> {
        self.it.save_registers()?;
        let code = &mut self.it.code;
        match self.settings.environment {
            Environment::OnStack => {
                let arguments = 8 * SAVED.len() as i32;
                code.mov(rax, ptr(rsp + arguments))?;
                code.lea(rdx, ptr(rsp + rax * 8 + (arguments + 16)))?;
            }
            Environment::ThirdArgument => {}
            Environment::Unavailable => code.xor(edx, edx)?,
        }
        code.sub(rsp, FRAME)?;
        code.mov(qword_ptr(rsp + FAILED_OPENS), 0)?;
        self.it.load_address(HEADER, self.settings.header)?;
        self.it.load_address(COUNTERS, self.settings.counters)
    }

    /// Copies the variable's value, or else the built-in name, to the path. `rdx` is the environment.
    fn choose_name(&mut self, variable: CodeLabel, name: CodeLabel) -> Result<(), IcedError> {
        let it = &mut self.it;
        let mut built_in = it.code.create_label();
        it.code.test(rdx, rdx)?;
        it.code.jz(built_in)?;
        let next_variable = it.here()?;
        it.code.mov(rsi, ptr(rdx))?;
        it.code.add(rdx, 8)?;
        it.code.test(rsi, rsi)?;
        it.code.jz(built_in)?;
        it.code.lea(rdi, ptr(variable))?;
        it.code.mov(ecx, self.settings.variable.len() as u32 + 1)?;
        it.code.repe().cmpsb()?;
        it.code.jne(next_variable)?;
        it.code.cmp(byte_ptr(rsi), 0)?;
        it.code.jne(self.take_name)?;
        it.place(&mut built_in)?;
        it.code.lea(rsi, ptr(name))?;
        it.place(&mut self.take_name)?;
        let before_first: i64 = if self.settings.file_per_process {
            -1
        } else {
            -2
        };
        it.code.mov(NUMBER, before_first)?;
        it.code.xor(ecx, ecx)?;
        let next_byte = it.here()?;
        it.code.cmp(ecx, NAME_LIMIT)?;
        it.code.ja(self.done)?;
        it.code.mov(al, ptr(rsi + rcx))?;
        it.code.lea(NAME_END, ptr(rsp + rcx + PATH))?;
        it.code.mov(ptr(NAME_END), al)?;
        it.code.inc(ecx)?;
        it.code.test(al, al)?;
        it.code.jnz(next_byte)
    }

    /// Stops in a process with raised privileges, or one that a write of this size would kill. `rdx` is
    /// the environment, and becomes zero if that cannot be trusted.
    fn check_process(&mut self, name: CodeLabel) -> Result<(), IcedError> {
        let mut trusted = self.it.code.create_label();
        for (real, effective) in [(call::GETGID, call::GETEGID), (call::GETUID, call::GETEUID)] {
            self.it.system_call(real)?;
            self.it.code.mov(ptr(rsp + OWNER), eax)?;
            self.it.system_call(effective)?;
            self.it.code.cmp(ptr(rsp + OWNER), eax)?;
            self.it.code.jne(self.done)?;
        }
        // File capabilities leave the ids alone, but not this. A daemon that changed its user before
        // it loaded us looks the same. Both may count, where their caller has no say in the path.
        self.it.code.mov(edi, PR_GET_DUMPABLE)?;
        self.it.system_call(call::PRCTL)?;
        self.it.code.test(eax, !2)?;
        self.it.code.jnz(trusted)?;
        self.it.code.xor(edx, edx)?;
        self.it.code.cmp(byte_ptr(name), u32::from(b'/'))?;
        self.it.code.jne(self.done)?;
        self.it.place(&mut trusted)?;
        self.it.code.mov(edi, RLIMIT_FSIZE)?;
        self.it.code.lea(rsi, ptr(rsp + SCRATCH))?;
        self.it.system_call(call::GETRLIMIT)?;
        self.it.code.test(eax, eax)?;
        self.it.code.jnz(self.done)?;
        self.it.code.mov(rax, ptr(rsp + SCRATCH))?;
        self.it.code.cmp(rax, ptr(HEADER + header::FILE_SIZE))?;
        self.it.code.jb(self.done)
    }

    /// Opens the next name of the pool that is a regular file of ours.
    fn open_next(&mut self, fallback_name: CodeLabel) -> Result<(), IcedError> {
        let [mut named, mut opened] = [(); 2].map(|()| self.it.code.create_label());
        self.it.place(&mut self.next_name)?;
        self.it.code.inc(NUMBER)?;
        self.it.code.js(named)?;
        self.it.code.cmp(NUMBER, POOL_LIMIT)?;
        self.it.code.jae(self.done)?;
        self.write_suffix()?;
        self.it.place(&mut named)?;
        self.it.code.lea(rdi, ptr(rsp + PATH))?;
        self.it.code.mov(esi, OPEN_FLAGS)?;
        self.it.code.mov(edx, 0o644)?;
        self.it.system_call(call::OPEN)?;
        self.it.code.mov(FILE, rax)?;
        self.it.code.test(rax, rax)?;
        self.it.code.jns(opened)?;
        self.look_into_failure()?;
        self.it.code.inc(dword_ptr(rsp + FAILED_OPENS))?;
        self.it
            .code
            .cmp(dword_ptr(rsp + FAILED_OPENS), FAILED_OPEN_LIMIT)?;
        self.it.code.jb(self.next_name)?;
        if self.settings.fallback_name.is_some() {
            self.it.code.lea(rsi, ptr(fallback_name))?;
            self.it.code.je(self.take_name)?;
            (self.it.code).cmp(dword_ptr(rsp + FAILED_OPENS), 2 * FAILED_OPEN_LIMIT)?;
            self.it.code.jb(self.next_name)?;
        }
        self.it.code.jmp(self.done)?;
        self.it.place(&mut self.close_and_go_on)?;
        self.on_file(call::CLOSE)?;
        self.it.code.jmp(self.next_name)?;
        self.it.place(&mut opened)?;
        self.read_status()?;
        let code = &mut self.it.code;
        code.mov(eax, ptr(rsp + (SCRATCH + STAT_MODE)))?;
        code.and(eax, 0o170_000)?;
        code.cmp(eax, 0o100_000)?;
        code.jne(self.close_and_stop)?;
        code.mov(eax, ptr(rsp + (SCRATCH + STAT_OWNER)))?;
        code.cmp(eax, ptr(rsp + OWNER))?;
        code.jne(self.close_and_go_on)
    }

    /// Goes on to another name if this one was too long or is taken, and else counts as a failure.
    fn look_into_failure(&mut self) -> Result<(), IcedError> {
        let [mut probe, mut failed] = [(); 2].map(|()| self.it.code.create_label());
        let code = &mut self.it.code;
        code.cmp(eax, NAME_TOO_LONG)?;
        code.jne(probe)?;
        // The name gives up its last byte to the suffix, as long as it has more than one.
        code.lea(rax, ptr(rsp + (PATH + 1)))?;
        code.cmp(NAME_END, rax)?;
        code.jbe(failed)?;
        code.cmp(byte_ptr(NAME_END - 2), u32::from(b'/'))?;
        code.je(failed)?;
        code.cmp(byte_ptr(NAME_END - 1), u32::from(b'/'))?;
        code.je(failed)?;
        code.test(NUMBER, NUMBER)?;
        code.js(failed)?;
        code.dec(NAME_END)?;
        code.dec(NUMBER)?;
        code.jmp(self.next_name)?;
        // Other users may hold any number of the pool's names.
        self.it.place(&mut probe)?;
        self.it.code.mov(esi, PROBE_FLAGS)?;
        self.it.system_call(call::OPEN)?;
        self.it.code.mov(FILE, rax)?;
        self.it.code.test(rax, rax)?;
        self.it.code.jns(self.close_and_go_on)?;
        self.it.place(&mut failed)
    }

    fn read_status(&mut self) -> Result<(), IcedError> {
        self.it.code.lea(rsi, ptr(rsp + SCRATCH))?;
        self.on_file(call::FSTAT)?;
        self.it.code.test(eax, eax)?;
        self.it.code.jnz(self.close_and_stop)
    }

    /// Writes `.N.fdata` after the name.
    fn write_suffix(&mut self) -> Result<(), IcedError> {
        let it = &mut self.it;
        it.code.mov(rax, NUMBER)?;
        it.code.mov(ecx, 10)?;
        it.code.push(0)?;
        let next_digit = it.here()?;
        it.code.xor(edx, edx)?;
        it.code.div(ecx)?;
        it.code.add(edx, u32::from(b'0'))?;
        it.code.push(rdx)?;
        it.code.test(eax, eax)?;
        it.code.jnz(next_digit)?;
        it.code.mov(rdi, NAME_END)?;
        it.code.mov(eax, u32::from(b'.'))?;
        let next_character = it.here()?;
        it.code.stosb()?;
        it.code.pop(rax)?;
        it.code.test(eax, eax)?;
        it.code.jnz(next_character)?;
        it.code.mov(rax, u64::from_le_bytes(*b".fdata\0\0"))?;
        it.code.mov(ptr(rdi), rax)
    }

    /// A file of the pool stays locked while it is mapped; a shared one only while it is set up.
    fn lock(&mut self) -> Result<(), IcedError> {
        let mut locked = self.it.code.create_label();
        let attempt = self.it.here()?;
        self.it.code.mov(esi, LOCK_EXCLUSIVE_OR_FAIL)?;
        self.on_file(call::FLOCK)?;
        // A file system without locks is no reason to lose the profile.
        self.it.code.cmp(eax, WOULD_BLOCK)?;
        self.it.code.jne(locked)?;
        if !self.settings.file_per_process {
            self.it.code.mov(qword_ptr(rsp + SCRATCH), 0)?;
            self.it
                .code
                .mov(qword_ptr(rsp + (SCRATCH + 8)), 1_000_000)?;
            self.it.code.lea(rdi, ptr(rsp + SCRATCH))?;
            self.it.code.xor(esi, esi)?;
            self.it.system_call(call::NANOSLEEP)?;
            self.it.code.inc(dword_ptr(rsp + WAITS))?;
            self.it.code.cmp(dword_ptr(rsp + WAITS), PATIENCE)?;
            self.it.code.jb(attempt)?;
        }
        self.it.code.jmp(self.close_and_go_on)?;
        self.it.place(&mut locked)
    }

    fn leave(&mut self) -> Result<(), IcedError> {
        self.it.place(&mut self.close_and_stop)?;
        self.on_file(call::CLOSE)?;
        self.it.place(&mut self.done)?;
        self.it.code.add(rsp, FRAME)?;
        self.it.restore_and_leave(self.settings.continues_at)
    }
}
