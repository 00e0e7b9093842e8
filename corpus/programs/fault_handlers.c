// Signal handlers that know the interrupted instruction: by its function's address, from a table of
// distances, from a table of addresses, and by the bytes that follow it.
//@ build gcc: gcc -O2
//@ build clang-fixed: clang -O1 -fno-pic -no-pie -fuse-ld=lld
//@ build gcc-static-O0: gcc -O0 -static
//@ moved: on_fault on_trap main
//@ pinned: fetch instruction_address_used
//@ pinned: by_distance instruction_address_used
//@ pinned: by_address instruction_address_used
//@ pinned: asks_by_trap instruction_address_used
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <unistd.h>
#define KEEP __attribute__((noipa, noinline, used))
#define NEXT(context) ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP]

long fetch(long *place);
__asm__(".text\n .globl fetch\n .type fetch, @function\n fetch: .cfi_startproc\n"
        "mov (%rdi), %rax\n add $1000, %rax\n ret\n .cfi_endproc\n .size fetch, .-fetch\n");
KEEP long give_up(void) { return -1; }

extern struct { int fault, recovery; } __start_distances[];
extern long addresses[2] __attribute__((visibility("hidden")));

KEEP long by_distance(long *place) {
  long value = -2;
  __asm__ volatile("1: mov (%1), %0\n 2:\n .pushsection distances, \"a\"\n .long 1b - ., 2b - .\n .popsection"
                   : "+r"(value) : "r"(place));
  return value;
}

KEEP long by_address(long *place) {
  long value = -3;
  __asm__ volatile("1: mov (%1), %0\n 2:\n .pushsection .data\n .p2align 3\n addresses: .quad 1b, 2b\n .popsection"
                   : "+r"(value) : "r"(place));
  return value;
}

KEEP int asks_by_trap(void) {
  int answer;
  __asm__ volatile("ud2\n .byte 0x74, 0" : "=a"(answer));
  return answer + 1;
}

KEEP void on_fault(int number, siginfo_t *information, void *context) {
  int *fault = &__start_distances->fault, *recovery = &__start_distances->recovery;
  if (NEXT(context) == (greg_t)fetch) NEXT(context) = (greg_t)give_up;
  else if (NEXT(context) == (greg_t)fault + *fault) NEXT(context) = (greg_t)recovery + *recovery;
  else if (NEXT(context) == addresses[0]) NEXT(context) = addresses[1];
  else _exit(1);
}

KEEP void on_trap(int number, siginfo_t *information, void *context) {
  ((ucontext_t *)context)->uc_mcontext.gregs[REG_RAX] = *(unsigned short *)(NEXT(context) + 2);
  NEXT(context) += 4;
}

KEEP void install(int number, void (*handler)(int, siginfo_t *, void *)) {
  struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO};
  sigaction(number, &action, 0);
}

int main(void) {
  install(SIGSEGV, on_fault);
  install(SIGILL, on_trap);
  printf("%ld %ld %ld %x\n", fetch(0), by_distance(0), by_address(0), asks_by_trap());
  return 42;
}
