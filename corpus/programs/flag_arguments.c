// Flags that cross a hot indirect call or jump, where a test for the usual target would lose them.
//@ build gcc-fixed: gcc -O2 -fno-pic -no-pie
//@ build gcc-fixed-kept: gcc -O2 -fno-pic -no-pie -DONLY_KEPT
//@ moved: keeps_carry jumps_with_carry
#include <stdio.h>
#define FUNCTION(name, body)                                                              \
  __asm__(".text\n.p2align 4\n.globl " #name "\n.type " #name ", @function\n" #name ":\n" \
          body "\n.size " #name ", . - " #name)

long ignores(long), takes_carry(long), passes_carry(long, long (*)(long));
long keeps_carry(long, long (*)(long)), jumps_with_carry(long, long);
FUNCTION(ignores, "lea 7(%rdi), %rax\nret");
#ifndef ONLY_KEPT
// Only the unusual target reads them, and not in its own code.
FUNCTION(takes_carry, "mov %rdi, %rax\njmp adds_carry");
FUNCTION(adds_carry, "dec %rax\njz 1f\nadc $0, %rax\n1: ret");
FUNCTION(passes_carry, "push %rbx\nstc\ncall *%rsi\npop %rbx\nret");
#endif
FUNCTION(keeps_carry, "push %rbx\nstc\ncall *%rsi\nadc $0, %rax\npop %rbx\nret");
FUNCTION(jumps_with_carry,
         "mov %rdi, %rax\nand $1, %esi\nstc\njmp *.Lcases(, %rsi, 8)\n"
         ".Lusual: adc $10, %rax\nret\n.Lunusual: adc $20, %rax\nret\n"
         ".pushsection .rodata\n.p2align 3\n.Lcases: .quad .Lusual, .Lunusual\n.popsection");

int main(void) {
  long sum = 0;
  for (long x = 0; x < 1000; x++) {
#ifndef ONLY_KEPT
    sum += passes_carry(x, x % 50 ? ignores : takes_carry);
#endif
    sum += keeps_carry(x, ignores) + jumps_with_carry(x, x % 50 == 0);
  }
  printf("%ld\n", sum);
  return 42;
}
