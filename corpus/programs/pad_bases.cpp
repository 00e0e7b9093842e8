// Exception tables that state their landing pads' base, and a cold part that two
// functions share, for a branch and for a pad.
//@ build bfd: g++ -O2
//@ build gold-fixed: g++ -O2 -fno-pic -no-pie -fuse-ld=gold
//@ build libcxx: clang++ -O2 -stdlib=libc++ -fuse-ld=lld
//@ moved: first_parent second_parent may_throw
//@ moved gold-fixed: zero_base
#include <assert.h>
#define KEEP __attribute__((noipa, noinline, used))

__asm__(R"(
  .pushsection .data
  .balign 8
.Lpersonality: .quad __gxx_personality_v0
  .popsection

  .macro framed name
  .type \name, @function
\name:
  .cfi_startproc
  .cfi_personality 0x9b, .Lpersonality
  .cfi_lsda 0x1b, .Ltable_\name
  .endm
  .macro returns name
  pop %rbx
  .cfi_adjust_cfa_offset -8
  ret
  .cfi_endproc
  .size \name, . - \name
  .endm

  // Its table has one call site, with four-byte fields, which catches everything.
  .macro parent name, mark, encoding, base, pad
  .text
  .globl \name
  framed \name
  push %rbx
  .cfi_adjust_cfa_offset 8
  .cfi_rel_offset %rbx, 0
  mov $\mark, %ebx
  test %edi, %edi
  js .Lnegative
.Lcall_\name:
  call may_throw
  add %ebx, %eax
  returns \name
  .pushsection .gcc_except_table, "a"
  .balign 4
.Ltable_\name:
  .byte \encoding
  .long \base
  .byte 0x9b, 2f - 1f
1:.byte 0x03, 13
  .long .Lcall_\name - \name, 5, \pad
  .byte 1, 1, 0
  .long 0
2:
  .popsection
  .endm

  parent first_parent, 100, 0x1b, orphan.cold-., .Lpad-orphan.cold
  parent second_parent, 200, 0x1b, orphan.cold-., .Lpad-orphan.cold
)"
#ifndef __PIC__
        "parent zero_base, 300, 0x03, 0, .Lpad\n"
#endif
        R"(
  .section .text.unlikely, "ax"
  .type orphan.cold, @function
orphan.cold:
  .cfi_startproc
  .cfi_def_cfa_offset 16
  .cfi_offset %rbx, -16
.Lnegative:
  neg %ebx
  jmp 1f
.Lpad:
  mov %rax, %rdi
  call __cxa_begin_catch@PLT
  call __cxa_end_catch@PLT
  add $50, %ebx
1:mov %ebx, %eax
  returns orphan.cold
  .text
)");

extern "C" {
int first_parent(int), second_parent(int), zero_base(int);
KEEP int may_throw(int x) {
  if (x == 0) throw x;
  return x;
}
}

int main() {
  assert(first_parent(1) == 101 && first_parent(-1) == -100 && first_parent(0) == 150);
  assert(second_parent(1) == 201 && second_parent(-1) == -200 && second_parent(0) == 250);
#ifndef __PIC__
  assert(zero_base(1) == 301 && zero_base(-1) == -300 && zero_base(0) == 350);
#endif
  return 42;
}
