// Branches to neighbouring functions in the middle of a function, which only the linker can shorten.
// After them come branch targets and changes to the unwind rules, which must follow.
//@ build gcc: g++ -Os
//@ build clang: clang++ -Os -fuse-ld=lld
//@ moved: guarded shrinking main
#include <cstdio>
#define KEEP extern "C" __attribute__((noipa, noinline, used))

extern "C" long shrinking(long), neighbour(long);
KEEP long throws_if_odd(long x) {
  if (x & 1) throw x;
  return x;
}

// The assembler makes these jumps long, as `{disp32}` asks.
__asm__(".text\n .globl neighbour\n .type neighbour, @function\n neighbour: .cfi_startproc\n"
        "  lea 100(%rdi), %rax\n ret\n .cfi_endproc\n .size neighbour, .-neighbour\n"
        ".globl shrinking\n .type shrinking, @function\n shrinking: .cfi_startproc\n"
        "0: cmp $1, %rdi\n {disp32} je neighbour\n"
        "   cmp $2, %rdi\n jne 1f\n {disp32} jmp neighbour\n"
        "1: cmp $10, %rdi\n jb 2f\n sub $10, %rdi\n jmp 0b\n"
        "2: push %rbx\n .cfi_adjust_cfa_offset 8\n .cfi_offset %rbx, -16\n"
        "   xor %ebx, %ebx\n call throws_if_odd\n"
        "   pop %rbx\n .cfi_adjust_cfa_offset -8\n .cfi_restore %rbx\n ret\n"
        "  .cfi_endproc\n .size shrinking, .-shrinking\n");

KEEP long guarded(long x) {
  try {
    return shrinking(x);
  } catch (long thrown) {
    return -thrown;
  }
}

int main() {
  for (long x = 0; x < 25; x++) std::printf("%ld\n", guarded(x));
  return 42;
}
