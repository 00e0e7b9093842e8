// A load that may fault, as in HotSpot. The handler knows it by its address, which is also that of
// its function.
//@ build pie: gcc -O2
//@ build fixed: clang -O2 -fno-pic -no-pie -fuse-ld=lld
//@ moved: on_fault main
//@ pinned: fetch instruction_address_used
#define _GNU_SOURCE
#include <assert.h>
#include <signal.h>
#include <stdio.h>
#define KEEP __attribute__((noipa, noinline, used))

int fetch(int *place, int otherwise), give_up(int *place, int otherwise);
__asm__(".text\n .globl fetch, give_up\n .type fetch, @function\n .type give_up, @function\n"
        "fetch: mov (%rdi), %eax\n ret\n"
        "give_up: mov %esi, %eax\n ret\n");

KEEP void on_fault(int number, siginfo_t *information, void *context) {
  greg_t *next = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
  assert(*next == (greg_t)fetch);
  *next = (greg_t)give_up;
}

int main(void) {
  struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &action, 0);
  int present = 5;
  printf("%d %d\n", fetch(&present, 6), fetch(0, 7));
  return 42;
}
