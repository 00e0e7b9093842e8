// Kept relocations that say less than they seem to: those of one section were removed, or a table
// of distances between functions never had any.
//@ build fixed-without-rodata: gcc -O2 -fno-pic -no-pie
//@ build pie-without-rodata: gcc -O2
//@ build distances: gcc -O2 -DDISTANCES
//@ then fixed-without-rodata pie-without-rodata: objcopy --remove-relocations=.rodata
//@ moved: choose twice main
#include <stdio.h>
#define KEEP __attribute__((noipa, noinline, used))

KEEP static long twice(long x) { return x > 9 ? x * 2000 : x + 70; }
KEEP static long thrice(long x) { return x * 3000 - x / 7; }
long (*const table[])(long) = {twice};

KEEP long choose(unsigned which, long x) {
  switch (which) {
    case 0: return twice(x) + 1;
    case 1: return x << 9;
    case 2: return thrice(x) - 2;
    case 3: return x / 11;
    case 4: return twice(x + 4) * 5;
    case 5: return ~x;
  }
  return 0;
}

#ifdef DISTANCES
__asm__(".section .rodata\n .p2align 2\n distances: .long 0, thrice - twice\n .text");
extern const int distances[] __attribute__((visibility("hidden")));
KEEP long call_at(char *base, int index) { return ((long (*)(long))(base + distances[index]))(12); }
#endif

int main(void) {
  long (*const *volatile entries)(long) = table;
  printf("%ld %d\n", entries[0](1), entries[0] == twice);
  for (unsigned which = 0; which < 7; which++) printf("%ld\n", choose(which, 100));
#ifdef DISTANCES
  printf("%ld %ld\n", call_at((char *)twice, 0), call_at((char *)twice, 1));
#endif
  return 42;
}
