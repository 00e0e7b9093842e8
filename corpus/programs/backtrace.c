// The unwind rules must be true at every instruction. The program single-steps itself,
// and unwinds from each step back to main, checking the stack pointer and a saved register.
//@ build gcc: gcc -O2
//@ build gcc-frame-pointer: gcc -O1 -fno-omit-frame-pointer -fuse-ld=gold
//@ build gcc-static-Os: gcc -Os -static
//@ build clang: clang -O2 -fuse-ld=lld
//@ build clang-block-sections: clang -O2 -fbasic-block-sections=all -fuse-ld=mold
//@ build gcc-O0: gcc -O0
//@ moved: several_exits leaf realigned with_table count_frames
#define _GNU_SOURCE
#include <assert.h>
#include <execinfo.h>
#include <signal.h>
#include <stdio.h>
#include <unwind.h>
#define KEEP __attribute__((noipa, noinline, used))

KEEP long leaf(long x) { return x & 1 ? x * 3 : x + 100000; }
KEEP __attribute__((cold)) long rare(long x) { return leaf(x) - 1; }

// Early returns give it a late prologue and several epilogues, so remembered unwind states.
KEEP long several_exits(long a, long b) {
  if (a < 1) return b;
  long first = leaf(a), second = leaf(b);
  if (first & 2) return leaf(first + second);
  for (long i = 0; i < a; i++) {
    first += leaf(second + i);
    if (i == 3) second += rare(first);
    if (first % 7 == 0) return first + b;
  }
  return first * second + a;
}

KEEP long realigned(long size) {
  _Alignas(64) volatile long aligned = size;
  return size & 1 ? several_exits(size, aligned) + 1 : leaf(aligned) + 2;
}

KEEP long with_table(long x) {
  switch (x) {
    case 0: return several_exits(x, 1) + 1;
    case 1: return realigned(x) * x;
    case 2: return leaf(x);
    case 3: return rare(x) + x;
    case 4: return several_exits(x, x) - realigned(x);
    case 5: return realigned(x) ^ x;
  }
  return several_exits(x, 2);
}

// Calls with_table under the trap flag, with a mark in rbx and its own stack pointer in rbp.
long stepped(long);
__asm__(".text\n .type stepped, @function\n stepped: .cfi_startproc\n"
        "push %rbx\n .cfi_adjust_cfa_offset 8\n .cfi_rel_offset %rbx, 0\n"
        "push %rbp\n .cfi_adjust_cfa_offset 8\n .cfi_rel_offset %rbp, 0\n"
        "push %rax\n .cfi_adjust_cfa_offset 8\n mov $0x600dcafe, %ebx\n mov %rsp, %rbp\n"
        "pushf\n .cfi_adjust_cfa_offset 8\n orl $0x100, (%rsp)\n popf\n .cfi_adjust_cfa_offset -8\n"
        "movl $1, inside(%rip)\n call with_table\n movl $0, inside(%rip)\n"
        "pushf\n .cfi_adjust_cfa_offset 8\n andl $~0x100, (%rsp)\n popf\n .cfi_adjust_cfa_offset -8\n"
        "pop %rcx\n .cfi_adjust_cfa_offset -8\n pop %rbp\n .cfi_adjust_cfa_offset -8\n"
        ".cfi_restore %rbp\n pop %rbx\n .cfi_adjust_cfa_offset -8\n .cfi_restore %rbx\n ret\n"
        ".cfi_endproc\n .size stepped, . - stepped\n");

volatile int inside;
static volatile int steps, lost;
enum { RBX = 3, RBP = 6 };

static _Unwind_Reason_Code visit(struct _Unwind_Context *frame, void *found) {
  if (!_Unwind_GetIP(frame)) return _URC_END_OF_STACK;
  if (_Unwind_GetGR(frame, RBX) == 0x600dcafe && _Unwind_GetGR(frame, RBP) == _Unwind_GetCFA(frame)) {
    *(int *)found = 1;
    return _URC_NORMAL_STOP;
  }
  return _URC_NO_REASON;
}

static void on_step(int number, siginfo_t *info, void *context) {
  // A breakpoint is no step, and stays fatal.
  if (info->si_code != TRAP_TRACE) {
    signal(SIGTRAP, SIG_DFL);
    raise(SIGTRAP);
  }
  if (!inside) return;
  int found = 0;
  _Unwind_Backtrace(visit, &found);
  steps++;
  lost += !found;
  if (!found) fprintf(stderr, "lost at %llx\n", ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP]);
}

KEEP int count_frames(int depth) {
  void *trace[64];
  volatile int count = depth ? count_frames(depth - 1) : backtrace(trace, 64);
  return count;
}

int main(void) {
  assert(count_frames(9) == count_frames(0) + 9);
  printf("%d frames\n", count_frames(3));
  struct sigaction action = {.sa_sigaction = on_step, .sa_flags = SA_SIGINFO | SA_NODEFER};
  sigaction(SIGTRAP, &action, NULL);
  for (long x = 0; x < 9; x++) printf("%ld\n", stepped(x));
  assert(steps > 200 && lost == 0);
  return 42;
}
