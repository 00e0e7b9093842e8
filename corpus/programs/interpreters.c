// Interpreters of a real size. If their jumps are not understood, they run on in the old bodies.
//@ build gcc-pie: gcc -O2
//@ build gcc-fixed: gcc -O2 -fno-pic -no-pie
//@ moved: shares_jump spills_table
//@ reclaimed: shares_jump spills_table
#include <stdio.h>
// Operation 0 stops. Each of the others adds its number, and runs `fetch`.
#define INTERPRETER(name, count, start, fetch)                                                  \
  long name(const unsigned char *);                                                             \
  __asm__(".text\n.p2align 4\n.globl " #name "\n.type " #name ", @function\n" #name ":\n"       \
          ".cfi_startproc\nxor %edx, %edx\nlea .L" #name "(%rip), %r8\n" start "\n"             \
          "1: mov %rdx, %rax\nret\n"                                                            \
          ".pushsection .data.rel.ro\n.p2align 3\n.L" #name ": .quad 1b\n.popsection\n"         \
          ".set number, 1\n.rept " #count "\n"                                                  \
          "1: add $number, %rdx\n" fetch "\n"                                                   \
          ".pushsection .data.rel.ro\n.quad 1b\n.popsection\n.set number, number + 1\n.endr\n"  \
          ".cfi_endproc\n.size " #name ", . - " #name)
#define LOAD "movzbl (%rdi), %eax\ninc %rdi\nmov (%r8, %rax, 8), %rax\n"

INTERPRETER(shares_jump, 40, LOAD ".Lshared: jmp *%rax", LOAD "jmp .Lshared");
INTERPRETER(spills_table, 200, LOAD "jmp *%rax",
            "mov %r8, -8(%rsp)\nlea (%rdx, %rdx), %r8\nxor %r8, %rdx\nmov -8(%rsp), %r8\n"
            LOAD "jmp *%rax");

int main(void) {
  static const unsigned char code[] = {1, 40, 7, 7, 23, 39, 2, 0};
  printf("%ld %ld\n", shares_jump(code), spills_table(code));
  return 42;
}
