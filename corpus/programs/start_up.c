// Every way into a file's code, and array bounds that equal a function's address.
//@ build bfd: gcc -O2 -fPIC -Wl,--no-relax -Wa,-mrelax-relocations=no
//@ build bfd-static: gcc -O2 -fPIC -static -Wa,-mrelax-relocations=no
//@ build gold-fixed: gcc -O2 -fno-pic -no-pie -fuse-ld=gold
//@ build lld: clang -O2 -fPIC -fuse-ld=lld
//@ build mold: gcc -Os -fuse-ld=mold
//@ flags: -Wl,-init=on_init,-fini=on_fini,-e,own_entry
//@ moved: early late before_all goodbye at_exit own_entry after_bound
//@ moved bfd gold-fixed lld mold: on_init on_fini
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#define KEEP __attribute__((noipa, noinline, used))

// Linkers place the two sections back to back, so the end of the first is the function's address.
__asm__(".pushsection bounded, \"ax\"\n .quad 1, 2, 3, 4\n .popsection\n"
        ".pushsection bounded_next, \"ax\"\n .globl after_bound\n .type after_bound, @function\n"
        "after_bound: .cfi_startproc\n mov $7, %eax\n ret\n .cfi_endproc\n"
        ".size after_bound, . - after_bound\n .popsection\n"
        ".text\n .globl own_entry\n .type own_entry, @function\n"
        "own_entry: .cfi_startproc\n .cfi_undefined %rip\n movl $1, entered(%rip)\n jmp _start\n"
        ".cfi_endproc\n .size own_entry, . - own_entry\n");

extern const long __start_bounded[], __stop_bounded[];
const long *volatile stored_end = __stop_bounded;
int after_bound(void);
int (*volatile stored_function)(void) = after_bound;
__attribute__((used, visibility("hidden"))) int entered;

static volatile long order;
KEEP void before_all(void) { order = order * 10 + 1; }
KEEP void on_init(void) { order = order * 10 + 2; }
KEEP __attribute__((constructor(200))) void early(void) { order = order * 10 + 3; }
KEEP __attribute__((constructor)) void late(void) { order = order * 10 + 4; }
KEEP void at_exit(void) { puts("at exit"); }
KEEP __attribute__((destructor)) void goodbye(void) { puts("destructor"); }
KEEP void on_fini(void) { puts("fini"); }
__attribute__((used, section(".preinit_array"))) static void (*preinit)(void) = before_all;

int main(void) {
  atexit(at_exit);
  assert(entered);
  printf("%ld\n", order);
  const long *volatile end = __stop_bounded;
  assert(end == stored_end && end - __start_bounded == 4);
  long sum = 0;
  for (const long *at = __start_bounded; at != end; at++) sum += *at;
  assert(sum == 10 && after_bound() == 7 && stored_function() == 7);
  return 42;
}
