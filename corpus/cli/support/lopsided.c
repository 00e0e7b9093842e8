// Spends its time in `spin`. `walk` is written by hand, so that tests know its offsets.
// Built with -DLIBRARY it is the library alone, and with -DUSER the program that needs it.
#include <stdio.h>
#include <stdlib.h>
#define KEEP __attribute__((noipa, noinline, used))

unsigned long spin(unsigned long rounds);
void walk(int rounds);

#ifndef USER
__asm__(".text\n"
        ".type helper, @function\n"
        "helper: .cfi_startproc; ret; .cfi_endproc; .size helper, . - helper\n"
        ".p2align 4; .globl walk; .type walk, @function\n"
        "walk: .cfi_startproc\n"
        "   push %rbx; .cfi_def_cfa_offset 16; .cfi_offset %rbx, -16\n"
        "   mov %edi, %ebx\n"
        "1: test $1, %bl\n" // 3
        "   je 2f\n"        // 6
        "   call helper\n"  // 8
        "2: dec %ebx\n"     // d
        "   jne 1b\n"       // f
        "   pop %rbx; .cfi_def_cfa_offset 8\n"
        "   ret; .cfi_endproc; .size walk, . - walk\n");

KEEP void never_called(void) { puts("never"); }

KEEP unsigned long spin(unsigned long rounds) {
  unsigned long state = 1;
  while (rounds--) {
    state = state * 6364136223846793005 + 1442695040888963407;
    if (state == 7) {
      fprintf(stderr, "%lu %lu %lu\n", state, rounds, rounds * 3);
      abort();
    }
  }
  return state;
}
#endif

#ifndef LIBRARY
int main(int count, char **arguments) {
  for (int call = 0; call < 7; call++) walk(10);
  printf("%lu\n", spin(count > 1 ? strtoul(arguments[1], NULL, 10) : 1000));
}
#endif
