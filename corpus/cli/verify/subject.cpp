// One of everything that the verifier checks. Labels named `at_*` mark what the tests damage.
#include <cstdio>
#include <stdexcept>

asm(R"(
.macro function name
  .globl \name
  .type \name, @function
  .p2align 4
\name:
  .cfi_startproc
.endm
.macro end name
  .cfi_endproc
  .size \name, . - \name
.endm
.text

function leaf
at_constant:
  lea 3(%rdi), %eax
  add $4, %eax
  ret
end leaf

function other
  endbr64
  lea 5(%rdi), %eax
  add $6, %eax
  ret
end other

function caller
  push %rbx
  .cfi_def_cfa_offset 16
  .cfi_offset %rbx, -16
at_call:
  call leaf
at_load:
  add number(%rip), %eax
at_address:
  lea other(%rip), %rdx
  cmp pointer(%rip), %rdx
at_branch:
  jne .Lunequal
  add $1, %eax
.Lunequal:
  pop %rbx
  .cfi_def_cfa_offset 8
  ret
end caller

# Two functions that are as large as a veneer, for the tests to make veneers of. The first has the
# unwind rules of any function's entry. The second has those of `at_branch`, and a personality.
function spare_at_entry
  mov %edi, %eax
  mov %esi, %edx
  ret
end spare_at_entry

function spare_in_frame
  .cfi_personality 0x9b, pointer
  .cfi_def_cfa_offset 16
  .cfi_offset %rbx, -16
  mov %esi, %eax
  mov %edi, %edx
  ret
end spare_in_frame

function counted
  mov %edi, %ecx
  xor %eax, %eax
.Lagain:
  add $2, %eax
  loop .Lagain
  ret
end counted

function chooser
  and $1, %edi
  lea .Ltable(%rip), %rdx
  movslq (%rdx, %rdi, 4), %rax
  add %rdx, %rax
  jmp *%rax
.Leven:
  mov $10, %eax
  ret
.Lodd:
  mov $11, %eax
  ret
end chooser

function stayer
  mov $1, %edi
at_old_jump:
  {disp32} jmp framed
end stayer

.irp name, first_twin, second_twin
function \name
  mov $77, %eax
  ret
end \name
.endr

function leaver
at_tail_call:
  jmp getpid@PLT
end leaver

.globl faller
.type faller, @function
faller:
  xor %edi, %edi
.size faller, . - faller
.type fallen, @function
fallen:
  lea 9(%rdi), %eax
  add $1, %eax
  ret
.size fallen, . - fallen

function framed
  push %rbp
  .cfi_def_cfa_offset 16
  .cfi_offset %rbp, -16
  mov %rsp, %rbp
  .cfi_def_cfa_register %rbp
  mov %edi, %eax
  pop %rbp
  .cfi_def_cfa %rsp, 8
  ret
end framed
)"
#ifndef __PIE__
R"(
function absolute
at_immediate:
  mov $other, %eax
at_lookalike:
  mov $0x1234, %edx
  ret
end absolute
)"
#endif
R"(
.section .rodata
.p2align 2
at_table:
.Ltable:
  .long .Leven - .Ltable, .Lodd - .Ltable
at_number:
number:
  .long 7, 8

.data
.p2align 3
at_pointer:
pointer:
  .quad other
twins:
  .quad first_twin, second_twin
.text
)");

extern "C" {
int caller(int), counted(int), chooser(int), stayer(), framed(int);

__attribute__((noipa)) void thrower(int value) {
  if (value > 0) throw std::runtime_error("thrown");
}

__attribute__((noipa)) int catcher(int value) {
  try {
    thrower(value);
  } catch (const std::runtime_error &) {
    return 1;
  }
  return 0;
}
}

int main() {
  int sum = caller(1) + counted(2) + chooser(0) + chooser(1) + stayer() + framed(1) + catcher(1);
  std::printf("%d\n", sum);
  return sum == 44 ? 42 : 1;
}
