// The loader writes a function's address into an instruction, and would not write into a copy.
//@ build bfd: gcc -O2
//@ build lld: clang -O2 -fuse-ld=lld
//@ flags: -Wl,-z,notext
//@ moved: target main
//@ pinned: loads_address modified_code
#include <assert.h>
#define KEEP __attribute__((noipa, noinline, used))

KEEP long target(long x) { return x * 1000 + 1; }
long (*volatile stored)(long) = target;

long (*loads_address(void))(long);
__asm__(".text\n .globl loads_address\n .type loads_address, @function\n"
        "loads_address: .cfi_startproc\n movabs $target, %rax\n ret\n .cfi_endproc\n"
        ".size loads_address, . - loads_address\n");

int main(void) {
  assert(loads_address() == stored && loads_address()(2) == 2001);
  return 42;
}
