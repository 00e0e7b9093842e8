// A runtime that looks up return addresses in a table, as OCaml's collector does.
//@ build bfd: gcc -O2
//@ build gold-fixed: gcc -O2 -fno-pic -no-pie -fuse-ld=gold
//@ build lld: clang -O2 -fuse-ld=lld
//@ moved: collect main
#include <assert.h>
#define KEEP __attribute__((noipa, noinline, used))

struct descriptor {
  void *return_address;
  long live_values;
};
extern const struct descriptor frame_table[];

KEEP long collect(void) {
  for (const struct descriptor *at = frame_table; at->return_address; at++)
    if (at->return_address == __builtin_return_address(0)) return at->live_values;
  return -1000;
}

// Returns the sum of the descriptors that its calls meet.
long managed(long rounds);
__asm__(".text\n .globl managed\n .type managed, @function\n managed: .cfi_startproc\n"
        "push %rbx\n .cfi_adjust_cfa_offset 8\n push %rbp\n .cfi_adjust_cfa_offset 8\n"
        "push %rax\n .cfi_adjust_cfa_offset 8\n mov %rdi, %rbx\n xor %ebp, %ebp\n"
        "1: test $1, %bl\n jz 2f\n call collect\n .Lodd: add %rax, %rbp\n"
        "2: call collect\n .Lalways: add %rax, %rbp\n dec %rbx\n jnz 1b\n mov %rbp, %rax\n"
        "pop %rcx\n .cfi_adjust_cfa_offset -8\n pop %rbp\n .cfi_adjust_cfa_offset -8\n"
        "pop %rbx\n .cfi_adjust_cfa_offset -8\n ret\n .cfi_endproc\n .size managed, . - managed\n"
        ".data\n .balign 8\n frame_table: .quad .Lodd, 1, .Lalways, 100, 0, 0\n .text\n");

int main(void) {
  assert(managed(6) == 603);
  return 42;
}
