// Jump tables whose length cannot be seen: no bounds check, entries far before and past the others,
// a base that is set once for a whole loop, and a function that is found only in pieces.
//@ build gcc: gcc -O2 -fno-asynchronous-unwind-tables
//@ build clang: clang -O2 -fuse-ld=lld
//@ build gcc-fixed: gcc -O2 -fno-pic -no-pie
//@ moved: interpret scattered main
//@ needs-symbols gcc: main
#include <stdio.h>
#define KEEP __attribute__((noipa, noinline, used))

int scattered(long index);
__asm__(".text\n .globl scattered\n .type scattered, @function\n scattered: .cfi_startproc\n"
        "  lea 9f(%rip), %rdx\n movslq (%rdx,%rdi,4), %rax\n add %rdx, %rax\n jmp *%rax\n"
        "1: mov $1, %eax\n ret\n 2: mov $2, %eax\n ret\n 3: mov $3, %eax\n ret\n 4: mov $4, %eax\n ret\n"
        "  .cfi_endproc\n .size scattered, .-scattered\n"
        ".section .rodata\n .p2align 2\n"
        "  .long 1b - 9f\n .fill 600, 4, 0x12345678\n"
        "9: .long 2b - 9b, 3b - 9b\n .fill 700, 4, -0x12345678\n .long 4b - 9b\n .text\n");

// The index seems to be 1 at most, but the callee and the kernel each replace it.
int after_call(void), after_system_call(void);
#define DISPATCH(name, before)                                                                  \
  ".text\n .globl " name "\n .type " name ", @function\n" name ": .cfi_startproc\n"              \
  "  push %rbx\n .cfi_adjust_cfa_offset 8\n" before                                              \
  "  lea 9f(%rip), %rdx\n movslq (%rdx,%rbx,4), %rax\n add %rdx, %rax\n"                         \
  "  pop %rbx\n .cfi_adjust_cfa_offset -8\n jmp *%rax\n"                                         \
  "1: mov $1, %eax\n ret\n 2: mov $2, %eax\n ret\n .cfi_endproc\n .size " name ", .-" name "\n" \
  ".section .rodata\n .p2align 2\n .long 2b - 9f\n .rept 8\n .long 1b - 9f\n .endr\n"                        \
  "9: .long 1b - 9b, 1b - 9b, 1b - 9b, 2b - 9b\n .text\n"
__asm__(".text\n .type choose_last, @function\n choose_last: mov $3, %ebx\n ret\n .size choose_last, 6\n"
        DISPATCH("after_call", "mov $1, %ebx\n call choose_last\n")
        // close(-1) returns -EBADF, which is -9.
        DISPATCH("after_system_call", "mov $3, %eax\n mov $-1, %edi\n syscall\n mov %rax, %rbx\n"));

// A path that cannot happen suggests a second table, eight bytes into the real one. The block at 4 seems
// to be reached only through that, and so only from itself, which proves nothing about its base.
int overlapping(long first, long second, int (*other)(void));
__asm__(".text\n .globl overlapping\n .type overlapping, @function\n overlapping: .cfi_startproc\n"
        "  lea 9f(%rip), %rax\n movslq (%rax,%rdi,4), %rcx\n add %rax, %rcx\n jmp *%rcx\n"
        "1: mov $1, %eax\n ret\n"
        "2: add $8, %rax\n jmp *%rdx\n"
        "3: mov $3, %eax\n ret\n .byte 0x66, 0x90\n"
        "4: movslq (%rax,%rsi,4), %rcx\n add %rax, %rcx\n jmp *%rcx\n"
        "  .cfi_endproc\n .size overlapping, .-overlapping\n"
        ".section .rodata\n .p2align 2\n"
        "9: .long 1b - 9b, 2b - 9b, 3b - 9b, 4b - 9b, 0x12345678\n .text\n");

unsigned long state;
KEEP void mix(unsigned long x) { state = state * 131 + x; }
KEEP __attribute__((cold)) void rare(unsigned long x) { state ^= x; }

KEEP void interpret(const int *code) {
  for (;;) switch (*code++) {
      case 0: return;
      case 1: mix(1); break;
      case 2: mix(state); mix(2); break;
      case 3: state <<= 3; break;
      case 4: rare(4); break;
      case 5: state -= 55; break;
      case 6: mix(state >> 6); break;
      default: __builtin_unreachable();
    }
}

// Without unwind entries, each call to a cold part starts what looks like another function.
#define CASE(n) case n: mix(n); if (state % 32 == 3) rare(n); mix(state >> n); if (state & 6) break;
KEEP void in_pieces(unsigned which) {
  switch (which) {
    default: mix(77);
    CASE(0) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
  }
  mix(which);
}

int main(void) {
  interpret((const int[]){1, 2, 3, 4, 5, 6, 6, 1, 0});
  for (unsigned which = 0; which < 15; which++) in_pieces(which);
  printf("%lx %d %d %d %d\n", state, scattered(-601), scattered(0), scattered(1), scattered(702));
  printf("%d %d\n", after_call(), after_system_call());
  printf("%d %d %d\n", overlapping(2, 0, 0), overlapping(3, 0, 0), overlapping(3, 2, 0));
  return 42;
}
