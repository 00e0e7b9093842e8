//! Code that is written by hand into an instrumented output, where the input has no-operations.

use anyhow::{Context, Result, ensure};

use crate::support::{Desk, at_empty_desk};
use relace_harness::elf::Elf;

/// At `room`, rdx and the carry flag are live, and rcx and the other flags are dead. There is no unwind
/// entry, so that inserted code may move the stack pointer without one.
const SUBJECT: &str = "
.globl main
.type main, @function
main:
  xor %eax, %eax
room:
  .fill 64, 1, 0x90
  mov $42, %ecx
  adc %edx, %eax
  mov %ecx, %eax
  ret
.size main, . - main
.section .note.GNU-stack, \"\", @progbits
";

const ENTER: &str = "lea -128(%rsp), %rsp";
const LEAVE: &str = "lea 128(%rsp), %rsp";

fn count_through(register: &str) -> String {
    format!(
        "mov counter(%rip), {register}; lea 1({register}), {register}; mov {register}, counter(%rip)"
    )
}

/// Returns the problems that the checker finds once `code` is in the room.
fn problems_with(desk: &Desk, code: &str) -> Result<String> {
    let output = Elf::read(&desk.path("output"))?;
    let main = output.symbol("main").context("no main")?.range.clone();
    let room = output
        .loaded(&main)?
        .windows(64)
        .position(|it| it == [0x90; 64]);
    let room = main.start + room.context("the room is gone")? as u64;
    let counter = output
        .section(".relace.counters")
        .context("no counters")?
        .range
        .start;
    desk.write("code.s", format!("{code}\n"))?;
    desk.run("as code.s -o code.o")?;
    desk.run(&format!(
        "ld code.o -o code --oformat=binary -e0 -Ttext={room:#x} --defsym=counter={counter:#x}"
    ))?;
    let (code, mut bytes) = (std::fs::read(desk.path("code"))?, output.bytes.clone());
    bytes[output.file_offset(room)?..][..code.len()].copy_from_slice(&code);
    desk.write("damaged", bytes)?;
    let [input, damaged, certificate] = ["input", "damaged", "certificate"].map(|it| desk.path(it));
    let mismatches = relace::verify_certificate(&input, &damaged, &certificate)?.mismatches;
    Ok(mismatches.iter().map(|it| it.problem.clone()).collect())
}

#[test]
fn inserted_code_may_change_only_what_is_dead() -> Result<()> {
    at_empty_desk(&["gcc", "as", "ld"], |desk| {
        desk.write("subject.s", SUBJECT)?;
        desk.run("gcc subject.s -o input")?;
        desk.run("relace input -o output -instrument --verify --certificate certificate")?;
        let (through_rdx, increment) = (count_through("%rdx"), "incq counter(%rip)");
        for (code, expected) in [
            (increment.into(), ""),
            (count_through("%rcx"), ""),
            (
                format!("{ENTER}; push %rdx; {through_rdx}; pop %rdx; {LEAVE}"),
                "",
            ),
            (
                format!("{ENTER}; pushf; addq $1, counter(%rip); popf; {LEAVE}"),
                "",
            ),
            ("addq $1, counter(%rip)".into(), "that is read at"),
            (through_rdx.clone(), "that is read at"),
            (count_through("%rbx"), "may be live"),
            (
                format!("{ENTER}; push %rax; {increment}; pop %rdx; {LEAVE}"),
                "that is read at",
            ),
            (
                format!("lea -8(%rsp), %rsp; push %rdx; {through_rdx}; pop %rdx"),
                "red zone",
            ),
            (
                format!("{ENTER}; {increment}; lea 136(%rsp), %rsp"),
                "pops the program's stack",
            ),
            (format!("{ENTER}; {increment}"), "no counter or guard has"),
            (format!("{ENTER}; push (%rdi); {increment}"), "reads memory"),
            (format!("{ENTER}; movq $0, 8(%rsp); {LEAVE}"), "no counter"),
            (
                format!("{ENTER}; push %rdx; popf; {increment}; {LEAVE}"),
                "never saved",
            ),
            ("mov %rax, %rbx".into(), "but this is 4889c3"),
            ("push %rax; pop %rbx".into(), "but this is 50"),
            (format!("1: {increment}; jmp 1b"), "control goes to"),
        ] {
            let (code, problems): (String, _) = (code.clone(), problems_with(desk, &code)?);
            ensure!(
                problems.contains(expected) && problems.is_empty() == expected.is_empty(),
                "{code}: expected {expected:?}, but got {problems:?}"
            );
        }
        Ok(())
    })
}
