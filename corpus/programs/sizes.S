// Thousands of functions, and one with thousands of blocks in more than 64 KiB.
//@ build lld: gcc -fuse-ld=lld
//@ moved: giant main
.set FUNCTIONS, 4000

.macro link_of_chain
  .type link\@, @function
link\@:
  .cfi_startproc
  test $1, %al
  jz 1f
  add $\@, %rax
1:rol $7, %rax
  ret
  .cfi_endproc
  .size link\@, . - link\@

  .pushsection .text.giant, "ax"
  test $(1 << (\@ % 7)), %al
  jnz 1f
  call link\@
1:lea \@(%rax,%rax,4), %rax
  .popsection
.endm

  .section .text.giant, "ax"
  .type giant, @function
giant:
  .cfi_startproc
  mov %rdi, %rax

  .text
  .rept FUNCTIONS
  link_of_chain
  .endr

  .section .text.giant, "ax"
  ret
  .cfi_endproc
  .size giant, . - giant

  .text
  .globl main
  .type main, @function
main:
  .cfi_startproc
  push %rbx
  .cfi_adjust_cfa_offset 8
  .cfi_rel_offset %rbx, 0
  mov $20, %ebx
1:mov %rbx, %rdi
  call giant
  lea format(%rip), %rdi
  mov %rax, %rsi
  xor %eax, %eax
  call printf@PLT
  dec %ebx
  jnz 1b
  pop %rbx
  .cfi_adjust_cfa_offset -8
  .cfi_restore %rbx
  mov $42, %eax
  ret
  .cfi_endproc
  .size main, . - main

  .section .rodata
format:
  .asciz "%lx\n"
  .section .note.GNU-stack, "", @progbits
