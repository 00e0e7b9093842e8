// Branches that only assembly has, and routines that run or jump into each other.
//@ build bfd: gcc
//@ build gold-fixed: gcc -no-pie -fuse-ld=gold
//@ build lld: clang -fuse-ld=lld
//@ build mold-fixed: clang -no-pie -fuse-ld=mold
//@ moved: counted_loop zero_counts conditional_loops prefixed every_condition falls_through
//@ moved: fallen_into jumps_inside two_entries loops_to_entry red_zone edge_of_reach main
//@ needs-symbols: two_entries
//@ needs-relocations gold-fixed mold-fixed: marked_inside
//@ pinned: marked_inside instruction_address_used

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

// These branches have only 8-bit displacements, no inverse, and leave the flags alone.
function counted_loop
  mov %edi, %ecx
  xor %eax, %eax
  stc
1:
  adc $0, %eax
  jrcxz 2f
  stc
2:
  loop 1b
  adc $100, %eax
  ret
end counted_loop

function zero_counts
  mov %edi, %ecx
  shl $32, %rcx
  jrcxz 1f
  jecxz 2f
  ud2
1:
  mov $1, %eax
  ret
2:
  mov $2, %eax
  ret
end zero_counts

function conditional_loops
  mov $10, %ecx
1:
  cmp %ecx, %edi
  loopne 1b
  mov %ecx, %eax
2:
  test $3, %cl
  loope 2b
  add %ecx, %eax
  ret
end conditional_loops

function prefixed
  test %edi, %edi
  .byte 0x3e // branch hint
  jz 1f
  js 2f
  .byte 0xf2 // bnd
  jmp 3f
1:
  .byte 0xf2
  call fallen_into
  rep ret
2:
  ud2
3:
  .byte 0x66, 0x66, 0x48 // the padding of a TLS call
  call fallen_into
  .byte 0xf2
  ret
end prefixed

// The flags of one comparison stay live through sixteen branches.
function every_condition
  xor %eax, %eax
  cmp $5, %edi
  .irp condition, o, no, b, ae, e, ne, be, a, s, ns, p, np, l, ge, le, g
  lea (%rax,%rax), %eax
  j\condition 1f
  lea 1(%rax), %eax
1:
  .endr
  ret
end every_condition

// Runs through padding into the next function.
function falls_through
  add $10, %edi
  cmp $12, %edi
  jb fallen_into
  add $10, %edi
end falls_through
  .balign 16
function fallen_into
  add $100, %edi
.Linside:
  lea 1000(%rdi), %eax
  ret
end fallen_into

// Lands within the bytes that a forwarding jump would cover.
function jumps_inside
  add $20000, %edi
  jmp .Linside
end jumps_inside

// One FDE and one size cover both entries.
function two_entries
  add %edi, %edi
  .globl second_entry
  .type second_entry, @function
second_entry:
  inc %edi
  .globl untyped_entry
untyped_entry:
  lea 500(%rdi), %eax
  ret
end two_entries

// A pointer to an instruction that is no function may be an entry, or be compared with a
// faulting address.
function marked_inside
  inc %edi
marked:
  lea 499(%rdi), %eax
  ret
end marked_inside

function loops_to_entry
  shr %edi
  cmp $9, %edi
  ja loops_to_entry
  mov %edi, %eax
  ret
end loops_to_entry

function red_zone
  mov %edi, -8(%rsp)
  mov %edi, -128(%rsp)
  test %edi, %edi
  jz 1f
  incl -8(%rsp)
1:
  mov -8(%rsp), %eax
  add -128(%rsp), %eax
  ret
end red_zone

// Each short branch only just reaches, so widening one widens the others.
function edge_of_reach
  xor %eax, %eax
1:
  dec %edi
  js 2f
  .rept 40
  add $1, %eax
  .endr
  jnz 1b
  jmp fail_elsewhere
  .skip 3, 0xcc
2:
  ret
end edge_of_reach
function fail_elsewhere
  ud2
end fail_elsewhere

  .data
  .balign 8
entries:
  .quad second_entry, marked, fallen_into
  .text

function main
  push %rbx
  .cfi_adjust_cfa_offset 8
  .cfi_rel_offset %rbx, 0
  expect 106, counted_loop, 5
  expect 1, zero_counts, 0
  expect 2, zero_counts, 1
  expect 6, conditional_loops, 5
  expect 1100, prefixed, 0
  expect 1101, prefixed, 1
  expect 0xa599, every_condition, 5
  expect 0x9955, every_condition, 4
  expect 1111, falls_through, 1
  expect 1122, falls_through, 2
  expect 21001, jumps_inside, 1
  expect 507, two_entries, 3
  expect 504, second_entry, 3
  expect 503, untyped_entry, 3
  expect 504, *entries(%rip), 3
  expect 502, *entries+8(%rip), 3
  expect 1103, *entries+16(%rip), 3
  expect 6, loops_to_entry, 100
  expect 7, red_zone, 3
  expect 120, edge_of_reach, 3
  mov $42, %edi
  call exit@PLT
fail:
  call abort@PLT
end main
