// `leaps` jumps to a label by a distance that only run time knows, so its old body goes on running.
// Its first probe lies under the jump that a rewrite puts over the old entry.
#include <sys/sdt.h>

volatile long distance;

__attribute__((noipa)) void leaps(void) {
  STAP_PROBE(old, entry);
  __asm__ volatile("mov distance(%%rip), %%rcx\n lea 1f(%%rip), %%rax\n add %%rcx, %%rax\n"
                   "jmp *%%rax\n 1:" ::: "rax", "rcx");
  STAP_PROBE(old, inner);
}

int main(void) {
  leaps();
  leaps();
}
