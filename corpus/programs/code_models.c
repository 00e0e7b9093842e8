// Calls, function addresses and data in every code model. Large PIC code finds the GOT from the
// address of one of its own instructions, and calls through 64-bit offsets from there.
//@ build gcc-medium-pic: gcc -O2 -mcmodel=medium -fPIC
//@ build gcc-medium-fixed: gcc -O2 -mcmodel=medium -fno-pic -no-pie -fuse-ld=gold
//@ build gcc-large-pic: gcc -O2 -mcmodel=large -fPIC
//@ build gcc-large-pie-O0: gcc -O0 -mcmodel=large -fPIE -fuse-ld=mold
//@ build gcc-large-fixed: gcc -Os -mcmodel=large -fno-pic -no-pie
//@ build gcc-large-shared: gcc -O2 -mcmodel=large -fPIC -DSPLIT -fuse-ld=gold
//@ build clang-medium-pic: clang -O2 -mcmodel=medium -fPIC -fuse-ld=lld
//@ build clang-large-pic: clang -O2 -mcmodel=large -fPIC -fuse-ld=lld
//@ build clang-large-fixed: clang -O2 -mcmodel=large -fno-pic -no-pie -fuse-ld=lld
//@ build clang-large-shared: clang -O2 -mcmodel=large -fPIC -DSPLIT -fuse-ld=lld
//@ build clang-high-base: clang -O2 -mcmodel=large -fno-pic -no-pie -fuse-ld=lld -nostartfiles -DOWN_START -Wl,--image-base=0x500000000
//@ library gcc-large-shared clang-large-shared:
// Without relocations, a label that is an offset from the GOT could be anywhere, the entry included.
//@ needs-relocations clang-large-pic clang-large-shared: with_labels
//@ moved: late_base local_callee exported_callee address_of_local with_labels main
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#define KEEP __attribute__((noipa, noinline, used))

typedef long Operation(long);
Operation exported_callee, late_base, with_labels, *address_of_local(void);
extern Operation *volatile stored[2];

#if defined(LIBRARY) || !defined(SPLIT)
long large_data[1 << 14] = {1, 2, 3};
static long large_zeroes[1 << 15], small_data = 4;

KEEP static long local_callee(long x) { return large_zeroes[x & 255] += x + small_data++; }
KEEP long exported_callee(long x) { return large_data[x % 3] + local_callee(x); }
KEEP Operation *address_of_local(void) { return stored[1] ? local_callee : NULL; }
KEEP __attribute__((cold)) static long rare(long x) { return printf("rare %ld\n", x); }
Operation *volatile stored[2] = {local_callee, exported_callee};

KEEP long late_base(long x) {
  if (x < 2) return x;
  long sum = 0;
  for (long i = 0; i < x; i++) {
    sum += i & 1 ? local_callee(i) : exported_callee(i);
    if (i == 4) sum += rare(sum);
  }
  return exported_callee(sum);
}

KEEP long with_labels(long x) {
  void *volatile target = x & 1 ? &&odd : &&even;
  goto *target;
odd: return local_callee(x) + 1;
even: return exported_callee(x) * 2;
}
#endif

#ifndef LIBRARY
KEEP int main(void) {
  assert(stored[0] == address_of_local() && stored[1] == exported_callee);
  for (long x = 0; x < 7; x++) printf("%ld %ld %ld\n", late_base(x), with_labels(x), stored[x & 1](x));
  return 42;
}

// The C library's start files do not link above 4 GiB.
#ifdef OWN_START
__attribute__((force_align_arg_pointer)) void _start(void) { exit(main()); }
#endif
#endif
