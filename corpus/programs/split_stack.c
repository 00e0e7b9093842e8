// __morestack resumes its caller one byte past the return address, in code that no branch reaches.
//@ build gold: gcc -O2 -fsplit-stack -fuse-ld=gold
//@ moved: leaf
//@ pinned: deep split_stack
#include <assert.h>
#define KEEP __attribute__((noipa, noinline, used))

KEEP __attribute__((no_split_stack)) long leaf(long x) { return x * 1000 % 7; }

KEEP long deep(long depth) {
  volatile char frame[2000];
  frame[depth % 2000] = leaf(depth);
  return depth ? deep(depth - 1) + frame[depth % 2000] : 0;
}

int main(void) {
  assert(deep(7000) == 21000);
  return 42;
}
