// Names that a profile must tell apart. Three locals share one, and they differ in size
// and shape, so the counts of one fit no other. The segments of lld's file start inside a page.
//@ build bfd: gcc -O2
//@ build lld: clang -O2 -fuse-ld=lld
//@ then: llvm-objcopy --redefine-sym twin_b=twin --redefine-sym twin_c=twin
//@ moved: twin suffixed.llvm.1 suffixed.llvm.2 function_1000 calls_odd_names
#include <stdio.h>
#define KEEP __attribute__((noipa, noinline, used))

static volatile long total;

KEEP static void twin(long x) { total += x; }
KEEP static void twin_b(long x) {
  for (long i = 0; i < x; i++) twin(i);
}
KEEP static void twin_c(long x) {
  if (x & 1) twin_b(x);
  if (x & 2) twin(x);
  total ^= x;
}

// Two that differ only in a suffix that LTO makes, and one named as a nameless function would be.
KEEP static void first(long x) __asm__("suffixed.llvm.1");
KEEP static void second(long x) __asm__("suffixed.llvm.2");
static void first(long x) { total -= x; }
static void second(long x) {
  while (x--) first(x);
}
KEEP void function_1000(long x) { total += x % 3 ? x : 1000; }

// fdata separates its fields by spaces, and numbers locals after a slash.
void calls_odd_names(void);
#define ODD(name, code)                                                                      \
  ".type \"" name "\", @function\n \"" name "\": .cfi_startproc\n" code "\n .cfi_endproc\n" \
  ".size \"" name "\", . - \"" name "\"\n"
__asm__(".text\n .globl \"with space\", calls_odd_names\n"
        ODD("with space", "mov $1, %eax\n ret")
        ODD("slash/2", "mov $2, %eax\n ret")
        ODD("calls_odd_names", "call \"with space\"\n jmp \"slash/2\""));

int main(void) {
  for (long x = 0; x < 20; x++) twin_c(x), second(x), function_1000(x), calls_odd_names();
  printf("%ld\n", total);
  return 42;
}
