// Symbols that lie, overlap or are missing, tiny functions, and extra code sections.
//@ build bfd: gcc
//@ build gold-fixed: gcc -no-pie -fuse-ld=gold
//@ build lld: clang -fuse-ld=lld
//@ build mold-fixed: clang -no-pie -fuse-ld=mold
//@ build no-locals: gcc -no-pie -Wl,--discard-all
//@ moved: aliased unsized too_short too_long no_unwind_entry calls_nameless in_other_section
//@ moved: three_bytes reads_object main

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

  .globl short_alias, empty_alias
  .weak weak_alias
  .type short_alias, @function
  .type empty_alias, @function
  .type weak_alias, @function
  .size short_alias, 2
short_alias:
empty_alias:
weak_alias:
function aliased
  test %edi, %edi
  jz 1f
  add $10, %edi
1:
  lea 1(%rdi), %eax
  ret
end aliased

function unsized
  lea 2000(%rdi), %eax
  ret
  .cfi_endproc

function too_short
  test %edi, %edi
  jnz 1f
  .size too_short, . - too_short
  inc %edi
1:
  lea 3000(%rdi), %eax
  ret
  .cfi_endproc

// Its size takes in the next function.
function too_long
  lea 4000(%rdi), %eax
  ret
  .cfi_endproc
function swallowed
  lea 5000(%rdi), %eax
  ret
end swallowed
  .size too_long, . - too_long

  .globl no_unwind_entry
  .type no_unwind_entry, @function
no_unwind_entry:
  lea 6000(%rdi), %eax
  ret
  .size no_unwind_entry, . - no_unwind_entry

// Neither a symbol nor an FDE: one is called, and only a pointer leads to the other.
.Lnameless:
  add $7, %edi
  jmp aliased
.Lpointed_at:
  add $8, %edi
  jmp unsized
function calls_nameless
  call .Lnameless
  inc %eax
  ret
end calls_nameless

// Back to back, with no room for a forwarding jump.
function one_byte
  ret
end one_byte
function three_bytes
  mov %edi, %eax
  ret
end three_bytes
function two_bytes
  jmp four_bytes
end two_bytes
function four_bytes
  lea 4(%rdi), %eax
  ret
end four_bytes
function only_a_marker
  endbr64
end only_a_marker
function marked
  endbr64
  xchg %edi, %eax
  ret
end marked

  .type object_in_text, @object
object_in_text:
  .long 0xc3c3c3c3, 0x12345678
  .size object_in_text, 8
function reads_object
  lea object_in_text(%rip), %rax
  mov (%rax,%rdi,4), %eax
  ret
end reads_object

  .section other_code, "ax", @progbits
function in_other_section
  add $9, %edi
  jmp too_short
end in_other_section
// An empty function at the very end of its section.
function nothing
end nothing

  .data
  .balign 8
pointers:
  .quad .Lpointed_at, one_byte, three_bytes, two_bytes, four_bytes, only_a_marker, marked
  .quad weak_alias, swallowed, nothing
  .text

function main
  push %rbx
  .cfi_adjust_cfa_offset 8
  .cfi_rel_offset %rbx, 0
  expect 12, aliased, 1
  expect 1, short_alias, 0
  expect 13, empty_alias, 2
  expect 2001, unsized, 1
  expect 3001, too_short, 0
  expect 3002, too_short, 2
  expect 4001, too_long, 1
  expect 6001, no_unwind_entry, 1
  expect 19, calls_nameless, 0
  expect 3, three_bytes, 3
  expect 0x12345678, reads_object, 1
  expect 3010, in_other_section, 1
  expect 2009, *pointers(%rip), 1
  mov $55, %eax
  expect 55, *pointers+8(%rip)
  expect 1, *pointers+16(%rip), 1
  expect 5, *pointers+24(%rip), 1
  expect 6, *pointers+32(%rip), 2
  expect 7, *pointers+40(%rip), 7
  expect 8, *pointers+48(%rip), 8
  expect 5001, *pointers+64(%rip), 1
  lea aliased(%rip), %rax
  cmp pointers+56(%rip), %rax
  jne fail
  lea three_bytes(%rip), %rax
  cmp pointers+16(%rip), %rax
  jne fail
  mov $42, %edi
  call exit@PLT
fail:
  call abort@PLT
end main
