// One flag at a time is live across counted edges, and across instructions that seem to
// write it but do not. main prints what each probe read, for every value of the flags.
//@ build bfd: gcc
//@ build gold-fixed: gcc -no-pie -fuse-ld=gold
//@ moved: carry parity adjust zero sign overflow direction past_inc past_rotate past_bit_test
//@ moved: past_stc past_sahf past_shift_by_cl past_shift_by_0 past_shift_by_32 past_empty_compare
//@ moved: past_adcx into_adc into_cmov into_cmc into_callee from_callee reads_zero sets_sign main
.macro begin name
  .text
  .type \name, @function
\name:
  .cfi_startproc
.endm

.macro end name
  .cfi_endproc
  .size \name, . - \name
.endm

// A probe takes the flags in rdi, and the way to go in rsi. `jrcxz` branches without any flag.
.macro probe name, between, read
  begin \name
  mov $0, %eax
  lea bytes + 1(%rip), %r8
  push %rdi
  .cfi_adjust_cfa_offset 8
  popf
  .cfi_adjust_cfa_offset -8
  mov %rsi, %rcx
  jrcxz 1f
  mov $0, %ecx
  \between
  jmp 2f
1:\between
2:mov %rsi, %rcx
  jrcxz 3f
  \read
  cld
  xor %edx, %edx
  ret
3:\read
  cld
  xor %edx, %edx
  ret
  end \name
  .section .data.rel.ro, "aw"
  .quad \name
.endm

.macro read_adjust
  lahf
  and $0x1000, %eax
  shr $12, %eax
.endm

.macro read_direction
  mov %r8, %rsi
  lodsb
  lodsb
.endm

.macro call_through_pointer
  call *pointer(%rip)
.endm

  begin reads_zero
  mov $0, %eax
  jrcxz 1f
  setz %al
  xor %edx, %edx
  ret
1:setnz %al
  xor %edx, %edx
  ret
  end reads_zero

  begin sets_sign
  mov %rdi, %rdx
  test %dl, %dl
  mov %rsi, %rcx
  jrcxz 1f
  ret
1:ret
  end sets_sign

  .section .data.rel.ro, "aw"
  .balign 8
pointer:
  .quad reads_zero
probes:
  probe carry, "", "setc %al"
  probe parity, "", "setp %al"
  probe adjust, "", read_adjust
  probe zero, "", "setz %al"
  probe sign, "", "sets %al"
  probe overflow, "", "seto %al"
  probe direction, "", read_direction
  probe past_inc, "inc %r9", "setc %al"
  probe past_rotate, "rol $1, %r9", "setz %al"
  probe past_bit_test, "bt $1, %r9", "setz %al"
  probe past_stc, stc, "sets %al"
  probe past_sahf, sahf, "seto %al"
  probe past_shift_by_cl, "shl %cl, %r9", "setz %al"
  probe past_shift_by_0, "shl $0, %r9", "setp %al"
  probe past_shift_by_32, "shl $32, %r9d", "sets %al"
  probe past_empty_compare, "repe cmpsb", "setz %al"
  probe past_adcx, "adcx %r8, %r9", "seto %al"
  probe into_adc, "", "adc $0, %eax"
  probe into_cmov, "mov $1, %edx", "cmovl %edx, %eax"
  probe into_cmc, cmc, "setbe %al"
  probe into_callee, "", call_through_pointer
  probe from_callee, "call sets_sign", "sets %al"
  .quad 0

  .globl main
  begin main
  .irp register, rbx, rbp, r12
  push %\register
  .cfi_adjust_cfa_offset 8
  .cfi_rel_offset %\register, 0
  .endr
  lea probes(%rip), %rbx
1:xor %ebp, %ebp
2:xor %r12d, %r12d
3:mov %rbp, %rdi
  mov %r12, %rsi
  call *(%rbx)
  lea '0'(%rax), %edi
  call putchar@PLT
  xor $1, %r12d
  jnz 3b
  // The next subset of CF, PF, AF, ZF, SF, DF and OF.
  sub $0xcd5, %ebp
  and $0xcd5, %ebp
  jnz 2b
  mov $10, %edi
  call putchar@PLT
  add $8, %rbx
  cmpq $0, (%rbx)
  jne 1b
  .irp register, r12, rbp, rbx
  pop %\register
  .cfi_adjust_cfa_offset -8
  .cfi_restore %\register
  .endr
  mov $42, %eax
  ret
  end main

  .section .rodata
bytes:
  .byte 1, 2, 3
  .section .note.GNU-stack, "", @progbits
