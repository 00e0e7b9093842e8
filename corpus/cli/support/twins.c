// Compiled twice, as a.c and with -DSECOND as b.c, so that its static functions have namesakes.
// With an argument it also takes the paths that a run without one leaves cold.
#include <stdio.h>
#include <sys/sdt.h>
#define KEEP __attribute__((noipa, noinline, used))

static volatile long total;

KEEP static void add(long x) { total += x; }
KEEP static void subtract(long x) { total -= x; }

static inline void twice(long x) {
  add(x);
  if (x & 4) add(x + 1);
}

KEEP static void work(int rounds, int rare) {
  STAP_PROBE(twins, start);
  for (int round = 0; round < rounds; round++) {
    if (rare && round % 5 == 0) {
      STAP_PROBE1(twins, rare, round);
      twice(round * total);
      total ^= 77;
    }
    switch (round % 7) {
    case 0: add(1); break;
    case 1: total *= 3; break;
    case 2: subtract(round); break;
    case 3: continue;
    case 4: twice(round); break;
    case 5: total >>= 1; break;
    }
    void (*volatile step)(long) = round % 16 ? add : subtract;
    step(round);
  }
}

void second(int rare);

#ifdef SECOND
void second(int rare) {
  for (int call = 0; call < 9; call++) work(40, rare);
}
#else
int main(int count, char **arguments) {
  work(23, count > 1);
  second(count > 1);
  printf("%ld\n", total);
}
#endif
