// The awkward jump tables, in assembly so that no compiler release can tidy them away.
//@ build bfd: gcc -O2
//@ build gold-fixed: gcc -O2 -fno-pic -no-pie -fuse-ld=gold
//@ build lld: clang -O2 -fuse-ld=lld
//@ build mold-fixed: clang -O2 -fno-pic -no-pie -fuse-ld=mold
//@ moved: two_jumps spilled_base merged_bases past_the_end follower live_flags sharer_a sharer_b
//@ moved: base_escapes function_table two_levels table_in_text biased_base
#include <stdio.h>

__asm__(
    ".macro function name\n .text\n .globl \\name\n .type \\name, @function\n \\name: .cfi_startproc\n .endm\n"
    ".macro end name\n .cfi_endproc\n .size \\name, . - \\name\n .endm\n"
    ".macro result label, value\n \\label: mov $\\value, %eax\n ret\n .endm\n"
    ".macro dispatch base\n movslq (\\base,%rdi,4), %rax\n add \\base, %rax\n jmp *%rax\n .endm\n"
    // Tables have no size, and each one touches the next.
    ".macro table name, targets:vararg\n .pushsection .rodata\n .balign 4\n \\name:\n"
    " .irp target, \\targets\n .long \\target - \\name\n .endr\n .popsection\n .endm\n"

    "function two_jumps\n"
    "  lea .Ltwo(%rip), %rdx\n cmp $2, %rdi\n jb 1f\n sub $1, %rdi\n dispatch %rdx\n"
    "1: movslq (%rdx,%rdi,4), %rax\n add %rdx, %rax\n notrack jmp *%rax\n"
    "  result .Ltwo0, 10\n result .Ltwo1, 11\n result .Ltwo2, 12\n"
    "end two_jumps\n table .Ltwo, .Ltwo0, .Ltwo1, .Ltwo2\n"

    "function spilled_base\n"
    "  lea .Lspill(%rip), %rax\n mov %rax, -8(%rsp)\n mov $3, %ecx\n"
    "1: xor %eax, %eax\n dec %ecx\n jnz 1b\n"
    "  mov -8(%rsp), %rdx\n movslq (%rdx,%rdi,4), %rax\n add -8(%rsp), %rax\n jmp *%rax\n"
    "  result .Lspill0, 20\n result .Lspill1, 21\n result .Lspill2, 22\n result .Lspill3, 23\n"
    "end spilled_base\n table .Lspill, .Lspill3, .Lspill2, .Lspill1, .Lspill0\n"

    // Tail merging left one jump for two tables.
    "function merged_bases\n"
    "  lea .Llow(%rip), %rdx\n cmp $2, %rdi\n jb 1f\n lea .Lhigh(%rip), %rdx\n sub $2, %rdi\n"
    "1: dispatch %rdx\n"
    "  result .Lm0, 30\n result .Lm1, 31\n result .Lm2, 32\n result .Lm3, 33\n"
    "end merged_bases\n table .Llow, .Lm0, .Lm1\n table .Lhigh, .Lm2, .Lm3\n"

    // The impossible case has the address of the next function.
    "function past_the_end\n"
    "  and $2, %edi\n lea .Lpast(%rip), %rdx\n dispatch %rdx\n"
    "  result .Lpast0, 40\n result .Lpast2, 42\n .Lpast_end:\n"
    "end past_the_end\n table .Lpast, .Lpast0, .Lpast_end, .Lpast2, .Lpast_end\n"
    "function follower\n lea 50(%rdi), %rax\n nop\n ret\n end follower\n"

    "function live_flags\n"
    "  lea .Lflags(%rip), %rdx\n mov %edi, %ecx\n and $1, %ecx\n movslq (%rdx,%rcx,4), %rcx\n"
    "  lea (%rdx,%rcx), %rcx\n mov $60, %eax\n cmp $2, %rdi\n jmp *%rcx\n"
    ".Lflags0: adc $2, %eax\n ret\n .Lflags1: sbb $4, %eax\n ret\n"
    "end live_flags\n table .Lflags, .Lflags0, .Lflags1\n"

    // One table, used by two functions, that leads into both.
    "function sharer_a\n lea .Lshared(%rip), %rdx\n dispatch %rdx\n"
    "  result .Lshared0, 70\n result .Lshared1, 71\n end sharer_a\n"
    "function sharer_b\n xor $3, %edi\n lea .Lshared(%rip), %rdx\n dispatch %rdx\n"
    "  result .Lshared2, 72\n result .Lshared3, 73\n end sharer_b\n"
    "table .Lshared, .Lshared0, .Lshared1, .Lshared2, .Lshared3\n"

    // The base also reaches data that lies after the table.
    "function base_escapes\n"
    "  and $1, %edi\n lea .Lescape(%rip), %rdx\n dispatch %rdx\n"
    ".Lescape0: mov 8(%rdx), %eax\n ret\n .Lescape1: mov 12(%rdx), %eax\n ret\n"
    "end base_escapes\n table .Lescape, .Lescape0, .Lescape1\n"
    ".pushsection .rodata\n .long 80, 81\n .popsection\n"

    "function function_table\n"
    "  cmp $3, %rdi\n ja follower\n lea .Lfunctions(%rip), %rdx\n dispatch %rdx\n"
    "end function_table\n table .Lfunctions, follower, two_jumps, live_flags, sharer_a\n"

    // The bounds check limits a table of bytes, which holds larger indices.
    "function two_levels\n"
    "  cmp $1, %rdi\n ja .Llevel0\n lea .Lbytes(%rip), %rdx\n movzbl (%rdx,%rdi), %edi\n"
    "  lea .Llevels(%rip), %rdx\n dispatch %rdx\n"
    "  result .Llevel0, 90\n result .Llevel1, 91\n result .Llevel2, 92\n result .Llevel3, 93\n"
    "end two_levels\n table .Llevels, .Llevel0, .Llevel1, .Llevel2, .Llevel3\n"
    ".pushsection .rodata\n .Lbytes: .byte 3, 2\n .popsection\n"

    // Table and targets share a section, so the entries have no relocations.
    "function table_in_text\n"
    "  lea .Linline(%rip), %rdx\n dispatch %rdx\n .balign 4\n"
    ".Linline: .long .Lin0 - .Linline, .Lin1 - .Linline, .Lin1 - .Linline, .Lin0 - .Linline\n"
    "  result .Lin0, 100\n result .Lin1, 101\n"
    "end table_in_text\n"

    // The first case is 2, and the displacement does the subtraction.
    "function biased_base\n"
    "  or $2, %edi\n lea .Lbiased(%rip), %rdx\n movslq -8(%rdx,%rdi,4), %rax\n add %rdx, %rax\n jmp *%rax\n"
    "  result .Lbiased2, 112\n result .Lbiased3, 113\n"
    "end biased_base\n table .Lbiased, .Lbiased2, .Lbiased3\n");

typedef int Function(long);
Function two_jumps, spilled_base, merged_bases, past_the_end, follower, live_flags, sharer_a,
    sharer_b, base_escapes, function_table, two_levels, table_in_text, biased_base;

int main(void) {
  for (long i = 0; i < 4; i++) {
    printf("%d %d %d %d ", two_jumps(i), spilled_base(i), merged_bases(i), past_the_end(i));
    printf("%d %d %d %d ", follower(i), live_flags(i), sharer_a(i), sharer_b(i));
    printf("%d %d %d ", base_escapes(i), function_table(i), two_levels(i));
    printf("%d %d\n", table_in_text(i), biased_base(i));
  }
  return 42;
}
