// A counter changes nothing. Each probe loads every general and vector register, the flags
// and the red zone, takes some edges, and stores it all again.
//@ build bfd: gcc -O2
//@ build lld-fixed: gcc -O2 -fno-pic -no-pie -fuse-ld=lld
//@ moved: branches through_table through_labels direct_calls tail_calls forks_and_returns
//@ moved: call_rax call_rcx call_rdx call_rbx call_rbp call_rsi call_rdi call_r8 call_r9 call_r10
//@ moved: call_r11 call_r12 call_r13 call_r14 call_r15 stack_operands memory_operands
#include <assert.h>
#include <cpuid.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

enum { RED_ZONE = 16, FRAME = 33, RAX = 0, REGISTERS = 15 };
// CF, PF, AF, ZF, SF, DF and OF.
enum { FLAGS = 0xcd5 };
// x87, SSE, AVX and the three parts of AVX-512.
enum { VECTOR_PARTS = 0xe7 };

struct state {
  _Alignas(64) unsigned char vectors[4096];
  unsigned long registers[REGISTERS], flags, stack[RED_ZONE + FRAME];
};
__attribute__((used, visibility("hidden"))) struct state before, after;
_Static_assert(offsetof(struct state, stack) == 4224, "the assembly has these offsets");

#define EACH_REGISTER "rax, rcx, rdx, rbx, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15"
__asm__(
    ".macro begin name\n .text\n .globl \\name\n .type \\name, @function\n"
    "\\name: .cfi_startproc\n .endm\n"
    ".macro end name\n .cfi_endproc\n .size \\name, . - \\name\n .endm\n"
    ".macro grow bytes\n lea -(\\bytes)(%rsp), %rsp\n .cfi_adjust_cfa_offset \\bytes\n .endm\n"

    ".macro probe name\n begin \\name\n"
    ".irp r, rbx, rbp, r12, r13, r14, r15\n push %\\r\n .cfi_adjust_cfa_offset 8\n .endr\n grow 264\n"
    "mov $0xe7, %eax\n xor %edx, %edx\n xrstor before(%rip)\n"
    "lea before+4224(%rip), %rsi\n lea -128(%rsp), %rdi\n mov $49, %ecx\n rep movsq\n"
    "grow 128\n push before+4216(%rip)\n .cfi_adjust_cfa_offset 8\n popf\n"
    ".cfi_adjust_cfa_offset -8\n grow -128\n"
    ".set at, 4096\n .irp r, " EACH_REGISTER "\n mov before+at(%rip), %\\r\n .set at, at + 8\n .endr\n"
    ".endm\n"

    ".macro finish name\n"
    ".set at, 4096\n .irp r, " EACH_REGISTER "\n mov %\\r, after+at(%rip)\n .set at, at + 8\n .endr\n"
    "grow 128\n pushf\n .cfi_adjust_cfa_offset 8\n pop after+4216(%rip)\n"
    ".cfi_adjust_cfa_offset -8\n grow -128\n cld\n"
    "lea -128(%rsp), %rsi\n lea after+4224(%rip), %rdi\n mov $49, %ecx\n rep movsq\n"
    "mov $0xe7, %eax\n xor %edx, %edx\n xsave after(%rip)\n grow -264\n"
    ".irp r, r15, r14, r13, r12, rbp, rbx\n pop %\\r\n .cfi_adjust_cfa_offset -8\n .endr\n"
    "ret\n end \\name\n .endm\n"

    // An instruction that changes nothing and is no padding.
    ".macro idle\n mov %r8, %r8\n .endm\n"
    ".macro fork cc\n j\\cc 1f\n idle\n jmp 2f\n 1: idle\n 2: idle\n .endm\n"

    "begin forks_and_returns\n fork c\n jz 1f\n ret\n 1: ret\n end forks_and_returns\n"
    "begin tail_calls\n idle\n js forks_and_returns\n jo 1f\n jmp forks_and_returns\n"
    "1: jmp *callee(%rip)\n end tail_calls\n"

    "probe branches\n"
    ".irp cc, o, no, c, nc, z, nz, be, a, s, ns, p, np, l, ge, le, g, rcxz\n fork \\cc\n .endr\n"
    "jp 1f\n idle\n 1: finish branches\n"

    "probe through_table\n movzbl %al, %eax\n lea .Ltable(%rip), %r10\n"
    "movslq (%r10,%rax,4), %r11\n lea (%r10,%r11), %r11\n mov before+4168(%rip), %r10\n jmp *%r11\n"
    ".Lfirst: idle\n .Lsecond: mov before+4176(%rip), %r11\n mov before+4096(%rip), %rax\n"
    "finish through_table\n"
    ".section .rodata\n .balign 4\n"
    ".Ltable: .rept 128\n .long .Lfirst - .Ltable, .Lsecond - .Ltable\n .endr\n"

    "probe through_labels\n jc 1f\n jmp *.Llabels(%rip)\n 1: jmp *.Llabels+8(%rip)\n"
    ".Lone: fork z\n .Lother: mov .Llabels+16(%rip), %rax\n mov %rax, -8(%rsp)\n"
    "mov before+4096(%rip), %rax\n jmp *-8(%rsp)\n"
    ".Llast: mov before+4344(%rip), %rax\n mov %rax, -8(%rsp)\n mov before+4096(%rip), %rax\n"
    "finish through_labels\n"
    ".data\n .balign 8\n .Llabels: .quad .Lone, .Lother, .Llast\n callee: .quad forks_and_returns\n"

    "probe direct_calls\n call forks_and_returns\n fork s\n call tail_calls\n finish direct_calls\n"
    ".irp r, " EACH_REGISTER "\n probe call_\\r\n call *%\\r\n finish call_\\r\n .endr\n"

    // One operand below the stack pointer, and some whose displacement grows if it is corrected.
    "probe stack_operands\n call *-16(%rsp)\n call *(%rsp)\n call *120(%rsp)\n call *256(%rsp)\n"
    "call *8(%rsp,%rax,8)\n finish stack_operands\n"
    "probe memory_operands\n call *callee(%rip)\n notrack call *(%rax)\n finish memory_operands\n");

typedef void probe(void);
probe branches, through_table, through_labels, direct_calls, forks_and_returns, call_rax, call_rcx,
    call_rdx, call_rbx, call_rbp, call_rsi, call_rdi, call_r8, call_r9, call_r10, call_r11, call_r12,
    call_r13, call_r14, call_r15, stack_operands, memory_operands;
static probe *const register_calls[] = {call_rax, call_rcx, call_rdx, call_rbx, call_rbp,
                                        call_rsi, call_rdi, call_r8,  call_r9,  call_r10,
                                        call_r11, call_r12, call_r13, call_r14, call_r15};

// Where the CPU saves each kind of vector register that it has.
static struct { unsigned offset, size; } parts[8] = {[1] = {160, 256}};

static void scramble(void *start, size_t size) {
  static unsigned long seed = 1;
  for (unsigned long *word = start; size; size -= 8) *word++ = seed = seed * 6364136223846793005 + 1;
}

static void prepare(unsigned long flags) {
  for (int part = 1; part < 8; part++) {
    scramble(before.vectors + parts[part].offset, parts[part].size);
    before.vectors[512] |= !!parts[part].size << part;
  }
  scramble(before.registers, sizeof before.registers);
  scramble(before.stack, sizeof before.stack);
  before.flags = flags;
}

static void check(probe *run, int makes_calls) {
  run();
  // A call puts its return address there.
  if (makes_calls) after.stack[RED_ZONE - 1] = before.stack[RED_ZONE - 1];
  assert((after.flags & FLAGS) == before.flags);
  assert(!memcmp(before.registers, after.registers, sizeof after.registers));
  assert(!memcmp(before.stack, after.stack, sizeof after.stack));
  for (int part = 1; part < 8; part++) {
    unsigned offset = parts[part].offset;
    assert(!memcmp(before.vectors + offset, after.vectors + offset, parts[part].size));
  }
}

int main(void) {
  unsigned enabled, ignored;
  __asm__("xgetbv" : "=a"(enabled), "=d"(ignored) : "c"(0));
  for (int part = 2; part < 8; part++)
    if (enabled & VECTOR_PARTS & 1 << part)
      __cpuid_count(0xd, part, parts[part].size, parts[part].offset, ignored, ignored);
  __asm__ volatile("xsave %0" : "+m"(before) : "a"(VECTOR_PARTS), "d"(0));

  static probe *volatile target = forks_and_returns;
  unsigned long flags = 0;
  do {
    prepare(flags);
    check(branches, 0), check(through_table, 0), check(through_labels, 0), check(direct_calls, 1);
    for (int index = 0; index < REGISTERS; index++) {
      prepare(flags);
      before.registers[index] = (unsigned long)target;
      check(register_calls[index], 1);
    }
    prepare(flags);
    before.registers[RAX] = 2;
    for (const int *slot = (int[]){-2, 0, 3, 15, 32, FRAME}; *slot != FRAME; slot++)
      before.stack[RED_ZONE + *slot] = (unsigned long)target;
    check(stack_operands, 1);
    before.registers[RAX] = (unsigned long)&target;
    check(memory_operands, 1);
    // The next subset of the flags.
  } while ((flags = (flags - FLAGS) & FLAGS));
  return 42;
}
