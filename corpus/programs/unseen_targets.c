// Tables whose ends and targets are easy to misjudge without relocations.
//@ build pie: gcc -O2
//@ build fixed: gcc -O2 -fno-pic -no-pie
//@ build small: gcc -Os -fno-omit-frame-pointer
//@ moved: into_cold_twice by_structures all_reached
#include <stdio.h>
#include <stdlib.h>
#define KEEP __attribute__((noipa, noinline, used))

volatile int shared;

KEEP __attribute__((cold, noreturn)) void finish(int status) { exit(status); }

// Only the table leads to the cold part: to its start, and to three bytes past that.
KEEP int into_cold_twice(int x, int which) {
  shared = 5;
  switch (which) {
    case 0: return shared + 1;
    case 1: return shared * 3;
    case 2: return shared ^ x;
    case 3: return shared - x;
    case 4: return shared * x;
    case 5: x++; // fall through
    case 6: finish(x);
  }
  return shared;
}

// Other data lies between the labels.
KEEP long by_structures(const unsigned char *code) {
  static const struct { void *label; const char *name; long cost; } operations[] = {
      {&&add, "add", 1}, {&&multiply, "multiply", 2}, {&&flip, "flip", 3}, {&&end, "end", 4}};
  long value = 1;
#define NEXT goto *operations[*code++].label
  NEXT;
add: value += 3; NEXT;
multiply: value *= 5; NEXT;
flip: value ^= 9; NEXT;
end: return value;
}

// The table follows the function and has no relocations, and no case looks unreached.
int all_reached(long);
__asm__(".text\n .globl all_reached\n .type all_reached, @function\n all_reached: .cfi_startproc\n"
        "  xor %eax, %eax\n lea .Lcases(%rip), %rdx\n movslq (%rdx,%rdi,4), %rcx\n add %rdx, %rcx\n"
        "  test %rdi, %rdi\n je .Lfirst\n jmp *%rcx\n"
        ".Lfirst: add $1, %eax\n .Lsecond: add $2, %eax\n .Lthird: add $4, %eax\n ret\n"
        "  .cfi_endproc\n .size all_reached, . - all_reached\n .p2align 2\n"
        ".Lcases: .long .Lfirst - .Lcases, .Lsecond - .Lcases, .Lthird - .Lcases\n");

int main(void) {
  static const unsigned char code[] = {0, 1, 2, 1, 0, 3};
  for (int i = 0; i < 5; i++) printf("%d %d\n", into_cold_twice(7, i), all_reached(i % 3));
  printf("%ld\n", by_structures(code));
  return into_cold_twice(42, 6);
}
