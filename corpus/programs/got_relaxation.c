// GOT operands that linkers may turn into direct ones, and references with no relocation.
//@ build bfd: gcc -O2
//@ build bfd-fixed: gcc -O2 -no-pie
//@ build bfd-nop-suffix: gcc -O2 -no-pie -Wl,-z,call-nop=suffix-nop
//@ build bfd-unrelaxed: gcc -O2 -no-pie -Wa,-mrelax-relocations=no -Wl,--no-relax
//@ build gold: gcc -O2 -fuse-ld=gold
//@ build gold-fixed: gcc -O2 -no-pie -fuse-ld=gold
//@ build lld: clang -O2 -fuse-ld=lld
//@ build lld-fixed: clang -O2 -no-pie -fuse-ld=lld
//@ build lld-unrelaxed: clang -O2 -no-pie -fuse-ld=lld -Wl,--no-relax
//@ build mold: gcc -O2 -fuse-ld=mold
//@ build mold-fixed: gcc -O2 -no-pie -fuse-ld=mold
//@ moved: by_call target by_jump by_load by_compare by_subtract by_push by_vector same_section
//@ moved: with_immediates
#include <assert.h>
#define KEEP __attribute__((noipa, noinline, used))

KEEP long target(long x) { return x * 1000 + 1; }
__attribute__((used)) int word;

__asm__(
    ".macro function name\n .text\n .globl \\name\n .type \\name, @function\n \\name: .cfi_startproc\n .endm\n"
    ".macro end name\n ret\n .cfi_endproc\n .size \\name, . - \\name\n .endm\n"
    "function by_call\n push %rax\n .cfi_adjust_cfa_offset 8\n call *target@GOTPCREL(%rip)\n"
    "  pop %rcx\n .cfi_adjust_cfa_offset -8\n end by_call\n"
    "function by_jump\n inc %rdi\n jmp *target@GOTPCREL(%rip)\n end by_jump\n"
    "function by_load\n mov target@GOTPCREL(%rip), %r9\n mov %r9, %rax\n end by_load\n"
    "function by_compare\n xor %eax, %eax\n cmp target@GOTPCREL(%rip), %rdi\n sete %al\n end by_compare\n"
    "function by_subtract\n mov %rdi, %rax\n sub target@GOTPCREL(%rip), %rax\n end by_subtract\n"
    "function by_push\n push target@GOTPCREL(%rip)\n .cfi_adjust_cfa_offset 8\n"
    "  pop %rax\n .cfi_adjust_cfa_offset -8\n end by_push\n"
    "function by_vector\n movq target@GOTPCREL(%rip), %xmm0\n movq %xmm0, %rax\n end by_vector\n"

    ".type neighbour, @function\n neighbour: mov $5, %eax\n ret\n .size neighbour, . - neighbour\n"
    "function same_section\n lea neighbour(%rip), %rax\n end same_section\n"
    ".pushsection .data\n .balign 8\n .globl stored_neighbour\n stored_neighbour: .quad neighbour\n .popsection\n"

    // An immediate after the displacement moves the point that it is relative to.
    "function with_immediates\n movl $0x01020304, word(%rip)\n addw $0x100, word(%rip)\n"
    "  xorb $1, word(%rip)\n imul $3, word(%rip), %eax\n cmpq $0, target@GOTPCREL(%rip)\n"
    "  jne 1f\n ud2\n 1:\n end with_immediates\n");

long by_call(long), by_jump(long), by_compare(void *), by_subtract(void *), with_immediates(void);
void *by_load(void), *by_push(void), *by_vector(void), *same_section(void);
extern long (*stored_neighbour)(void);
void *volatile stored = target;

int main(void) {
  assert(by_call(2) == 2001 && by_jump(2) == 3001);
  assert(by_load() == stored && by_push() == stored && by_vector() == stored);
  assert(by_compare(stored) && !by_compare(main) && by_subtract(stored) == 0);
  assert(same_section() == stored_neighbour && stored_neighbour() == 5);
  assert(with_immediates() == 3 * 0x01020405);
  return 42;
}
