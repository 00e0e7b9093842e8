// A case for each pass, and beside it the cases that the pass must leave alone.
//@ build gcc: gcc -O2 -fno-ipa-icf
//@ build gcc-fixed-ibt: gcc -O2 -fno-ipa-icf -fno-pic -no-pie -fcf-protection -Wl,-z,ibtplt
//@ build clang-got: clang -O2 -fuse-ld=lld -Wl,--no-relax
//@ moved: main calls_often dispatches by_hand
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define KEEP __attribute__((noipa, noinline, used))
#define FUNCTION(name, body)                                                                    \
  __asm__(".text\n.p2align 4\n.globl " #name "\n.type " #name ", @function\n" #name ":\n"       \
          ".cfi_startproc\n" body "\n.cfi_endproc\n.size " #name ", . - " #name)

volatile long sink;

// The first two may share a body, and then so may their callers. The last two are compared.
#define TWIN(name) \
  KEEP long name(long x) { return strtol("17", 0, 10) * x + 3; }
TWIN(twin_a) TWIN(twin_b) TWIN(compared_a) TWIN(compared_b)
KEEP long uses_twin_a(long x) { return twin_a(x) ^ 5; }
KEEP long uses_twin_b(long x) { return twin_b(x) ^ 5; }
long (*volatile compared[])(long) = {compared_a, compared_b};
// Their bytes differ only in an address.
long first = 1, second = 2;
KEEP long reads_first(void) { return first; }
KEEP long reads_second(void) { return second; }

KEEP long clamp(long x) { return x < 0 ? reads_second() : x; }
KEEP size_t length_of(const char *text) { return strlen(text); }
// A debugger's hook, and a function that looks at the stack.
KEEP void hook(void) { __asm__ volatile(""); }
KEEP void *return_address(void) { sink = 0; return __builtin_return_address(0); }
KEEP long seventh(long a, long b, long c, long d, long e, long f, long g) { return g; }
KEEP long calls_often(long x) {
  hook();
  assert(return_address() != return_address());
  return clamp(x % 50 - 1) + length_of("four") + seventh(1, 2, 3, 4, 5, 6, x) + reads_first();
}

KEEP long usual(long x) { return twin_a(x) + 1; }
KEEP long unusual(long x) { return twin_b(x) - 1; }
long (*targets[])(long) = {usual, unusual};
KEEP long calls_indirectly(long (**target)(long), long x) { return (*target)(x) + x; }

KEEP long dispatches(unsigned kind, long x) {
  switch (kind) {
    case 0: return x * 3 + sink;
    case 1: return x / 7 - sink;
    case 2: return (x << 4) + sink;
    case 3: return (x ^ 77) + sink;
    case 4: return x % 11 + sink;
    case 5: return sink - x;
    default: return 0;
  }
}

// Runs one part on each call, the next on one in a hundred, and the last never.
KEEP long lukewarm(long x) {
  if (x % 100 == 0)
    for (int round = 0; round < 2; round++) {
      sink = sink * 3 + x, sink ^= x << 3, sink += sink / 7, sink -= sink % 13;
      sink = sink * 5 - x, sink ^= x << 7, sink += sink / 9, sink = 0;
    }
  if (x < 0) printf("%ld is negative\n", x), exit(1);
  return x + 1;
}

long by_hand(long), tests_first(long), joins(long), branches_to_tail_call(long), through_got(long);
long spins(long), from_middle(long), calls_from_red_zone(void), leans(long), branches_nowhere(long);
FUNCTION(by_hand,
         "push %rbx\n.cfi_adjust_cfa_offset 8\n"
         ".byte 0x48, 0xb8\n.quad 5\n"                     // movabs $5, %rax
         ".byte 0x48, 0x81, 0xc0\n.long -2\n"              // add $-2, %rax
         ".byte 0x0f, 0x1f, 0x40, 0\n"                      // nopl
         ".byte 0x48, 0x8d, 0x84, 0x38\n.long 4\n"         // lea 4(%rax, %rdi), %rax
         "movq $-1, %rcx\nadd %rcx, %rax\n"
         "test %rdi, %rdi\njs 1f\n1: jns 2f\ndec %rax\n2: jmp 3f\n"
         "4: pop %rbx\n.cfi_adjust_cfa_offset -8\nrep ret\n.cfi_adjust_cfa_offset 8\n3: jmp 4b");
// Two ways round the loop meet at its test, so one of them must jump.
FUNCTION(tests_first,
         "xor %eax, %eax\n1: dec %rdi\njs 3f\ntest $1, %dil\njz 2f\n"
         "add $3, %rax\njmp 1b\n2: add $5, %rax\njmp 1b\n3: ret");
FUNCTION(joins,
         "mov (%rsp), %rax\ntest $1, %dil\njz 1f\nlea 1(%rdi), %rax\njmp 2f\n"
         "1: lea 2(%rdi), %rax\n2: add %rax, %rax\nret");
FUNCTION(branches_to_tail_call,
         "mov (%rsp), %rax\ntest $7, %dil\njz 1f\nmov %rdi, %rax\nret\n1: jmp by_hand");
FUNCTION(through_got,
         "push %rbx\n.cfi_adjust_cfa_offset 8\ncall *joins@GOTPCREL(%rip)\n"
         "pop %rbx\n.cfi_adjust_cfa_offset -8\nmov %rax, %rdi\njmp *by_hand@GOTPCREL(%rip)");
// Its loop would lie across two cache lines.
FUNCTION(spins,
         "mov (%rsp), %rax\nxor %eax, %eax\n.rept 13\nadd $0, %rax\n.endr\n"
         "1: add %rdi, %rax\nadd $1, %rax\ndec %rdi\njnz 1b\nret");

// Its table is indexed from the middle, so a copy from the base on would be too short.
FUNCTION(from_middle,
         "lea 9f(%rip), %rdx\nmovslq (%rdx, %rdi, 4), %rax\nadd %rdx, %rax\njmp *%rax\n"
         "1: mov $10, %eax\nret\n2: mov $20, %eax\nret\n3: mov $30, %eax\nret\n"
         ".pushsection .rodata\n.p2align 2\n.long 1b - 9f, 2b - 9f\n9: .long 3b - 9b\n.popsection");
// A guard must not push over the operand.
FUNCTION(calls_from_red_zone,
         "push %rbp\n.cfi_adjust_cfa_offset 8\nmov %rsp, %rbp\nlea reads_first(%rip), %rax\n"
         "mov %rax, -8(%rbp)\ncall *-8(%rbp)\npop %rbp\n.cfi_adjust_cfa_offset -8\nret");
FUNCTION(branches_nowhere, "test %rdi, %rdi\njz 1f\n1: lea 1(%rdi), %rax\nret");

// The test at 1 mostly goes to 2. Both its ways have hotter sources, so neither follows it.
FUNCTION(leans,
         "mov (%rsp), %rax\nxor %eax, %eax\ntest $15, %dil\njz 1f\n"
         "test $1, %dil\njz 4f\nadd $1, %rax\n2: add $2, %rax\nret\n"
         "4: add $4, %rax\njmp 3f\n"
         "1: test $0x70, %dil\njnz 2b\n3: add $3, %rax\nret");

int main(void) {
  long sum = 0;
  for (long x = 0; x < 3000; x++) {
    sum += uses_twin_a(x) - uses_twin_b(x + 1) + compared[x & 1](x) + calls_often(x);
    sum += calls_indirectly(&targets[x % 16 == 0], x) + dispatches(x % 10 ? 3 : x / 10 % 7, x);
    sum += lukewarm(x) + by_hand(x - 9) + tests_first(x % 5) + joins(x);
    sum += branches_to_tail_call(x) + through_got(x) + spins(20);
    sum += from_middle(x % 3 - 2) + calls_from_red_zone() + branches_nowhere(x) + leans(x);
  }
  assert(compared[0] != compared[1] && reads_first() != reads_second());
  printf("%ld\n", sum);
  return 42;
}
