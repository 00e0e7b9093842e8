// A restartable sequence. The kernel aborts it only if the fault lies in the range that
// its descriptor gives, and only if a signature precedes the abort handler.
//@ build bfd: gcc -O2
//@ build gold-fixed: gcc -O2 -fno-pic -no-pie -fuse-ld=gold
//@ build lld: clang -O2 -fuse-ld=lld
//@ has: __rseq_cs
//@ moved: on_fault main
#include <assert.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/rseq.h>
#define KEEP __attribute__((noipa, noinline, used))

static char *page;

KEEP void on_fault(int number) { assert(mprotect(page, 4096, PROT_READ) == 0); }

// Returns whether the sequence got to its end.
int commits(struct rseq *area, char *page);
__asm__(".text\n .globl commits\n .type commits, @function\n commits: .cfi_startproc\n"
        "lea .Ldescriptor(%rip), %rax\n mov %rax, 8(%rdi)\n"
        ".Lstart: test %rsi, %rsi\n jz .Labort\n movb (%rsi), %al\n"
        ".Lcommitted: mov $1, %eax\n ret\n"
        ".byte 0x0f, 0xb9, 0x3d\n .long 0x53053053\n .Labort: xor %eax, %eax\n ret\n"
        ".cfi_endproc\n .size commits, . - commits\n"
        ".pushsection __rseq_cs, \"aw\"\n .balign 32\n"
        ".Ldescriptor: .quad 0, .Lstart, .Lcommitted - .Lstart, .Labort\n .popsection\n");

int main(void) {
  struct rseq *area = (void *)((char *)__builtin_thread_pointer() + __rseq_offset);
  page = mmap(0, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  signal(SIGSEGV, on_fault);
  // Preemption aborts it too, before the fault. Where the kernel lacks the feature, nothing does.
  for (int tries = 0; tries < 8; tries++) {
    mprotect(page, 4096, PROT_NONE);
    assert(commits(area, page) == (__rseq_size == 0));
  }
  return 42;
}
