// Constants among the instructions, under honest names, misleading ones and none.
//@ build bfd: gcc
//@ build gold-fixed: gcc -no-pie -fuse-ld=gold
//@ build lld: clang -fuse-ld=lld
//@ build mold-fixed: clang -no-pie -fuse-ld=mold
//@ moved: pool_after pool_inside reads_disguised reads_unnamed after_no_return reads_code plain main
//@ pinned: inline_argument_user inner_call
//@ pinned: undecodable undecodable
//@ moved: skips_prefix
//@ pinned: skips_opcode overlapping_instructions

.macro function name
  .globl \name
  .type \name, @function
\name:
  .cfi_startproc
.endm
.macro end name
  .cfi_endproc
  .size \name, . - \name
.endm
// Calls a function with one argument, and fails the program unless it returns `result`.
.macro expect result, callee, argument=0
  mov $\argument, %edi
  call \callee
  cmp $\result, %eax
  jne fail
.endm

  .section .note.GNU-stack, "", @progbits
  .text

// The pool is inside the symbol's size, and must stay 16-byte aligned.
function pool_after
  movdqa .Lpool(%rip), %xmm0
  paddd .Lpool + 16(%rip), %xmm0
  movd %xmm0, %eax
  ret
  .balign 16
.Lpool:
  .long 0xe8, 0xe9, 0xeb, 0xc3, 0x100, 0, 0, 0
end pool_after

function pool_inside
  lea 1f(%rip), %rax
  jmp 2f
1:
  .byte 0xe8, 1, 0, 0, 0, 0x0f, 0x84, 0x90
2:
  movzbl (%rax,%rdi), %eax
  ret
end pool_inside

// Data that claims to be a function, and decodes as a call and a jump.
  .type disguised, @function
disguised:
  .byte 0xe8, 0, 0, 0, 0, 0xe9, 0x10, 0, 0, 0, 0xc3
  .size disguised, . - disguised
function reads_disguised
  lea disguised(%rip), %rdx
  movzbl (%rdx,%rdi), %eax
  ret
end reads_disguised

// Data that looks like padding, reached backwards from the label after it.
  .byte 0x90, 0x90, 0xcc, 0xcc, 0, 0, 0x66, 0x90
.Lpadding_end:
  .byte 0x90
function reads_unnamed
  lea .Lpadding_end(%rip), %rdx
  movzbl -8(%rdx,%rdi), %eax
  ret
end reads_unnamed

// Nothing marks the end of the code but a call that never returns.
function after_no_return
  test %edi, %edi
  jnz 1f
  mov .Lafter(%rip), %eax
  ret
1:
  call abort@PLT
.Lafter:
  .long 0x01c3c031
end after_no_return

// Another function reads this one's first instruction, where a forwarding jump would go.
function read_as_data
.Lread:
  mov $0x11223344, %eax
  ret
end read_as_data
function reads_code
  mov .Lread + 1(%rip), %eax
  ret
end reads_code

function plain
  lea 1000(%rdi), %eax
  ret
end plain

// The call pushes the address of the data that it jumps over.
function inline_argument_user
  call 1f
  .long 0x12345
1:
  .cfi_adjust_cfa_offset 8
  pop %rax
  .cfi_adjust_cfa_offset -8
  mov (%rax), %edi
  jmp plain
end inline_argument_user

// Pinned code must still reach the functions that moved.
function undecodable
  test %edi, %edi
  jz plain
  .byte 0x06, 0x07, 0x0e
  ret
end undecodable

// Old glibc skips the lock prefix when there is one thread.
function skips_prefix
  movl $7, -4(%rsp)
  test %edi, %edi
  jz 1f
  lock
1:
  incl -4(%rsp)
  mov -4(%rsp), %eax
  ret
end skips_prefix

// The branch lands on the immediate, which is also code.
function skips_opcode
  mov $3, %eax
  test %edi, %edi
  jz 1f
  .byte 0xb8
1:
  inc %eax
  inc %eax
  ret
end skips_opcode

function main
  push %rbx
  .cfi_adjust_cfa_offset 8
  .cfi_rel_offset %rbx, 0
  expect 0x1e8, pool_after
  expect 0xe8, pool_inside, 0
  expect 0x84, pool_inside, 6
  expect 0, reads_disguised, 1
  expect 0x10, reads_disguised, 6
  expect 0x90, reads_unnamed, 0
  expect 0x66, reads_unnamed, 6
  expect 0x01c3c031, after_no_return
  expect 0x11223344, read_as_data
  expect 0x11223344, reads_code
  expect 1001, plain, 1
  expect 0x1272d, inline_argument_user
  expect 1000, undecodable
  expect 8, skips_prefix, 0
  expect 8, skips_prefix, 1
  expect 5, skips_opcode, 0
  expect 0xc0ffc0ff, skips_opcode, 1
  mov $42, %edi
  call exit@PLT
fail:
  call abort@PLT
end main
