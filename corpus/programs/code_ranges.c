// Asks where its code runs: it orders return addresses against functions and linker symbols, knows
// one by a pointer, and reads the bytes at another.
//@ build gcc: gcc -O2
//@ build clang-fixed: clang -O2 -fno-pic -no-pie -fuse-ld=lld
//@ moved: bystander main
//@ pinned: asks_text instruction_address_used
//@ pinned: in_own_section instruction_address_used
//@ pinned: bounded instruction_address_used
//@ pinned: marked_call instruction_address_used
//@ pinned: inline_operand instruction_address_used
//@ pinned: skipped_bytes instruction_address_used
#include <stdio.h>
#define KEEP __attribute__((noipa, noinline, used))

extern char __executable_start[], etext[], __start_allocator[], __stop_allocator[];
extern void *marked_return;
int marked_call(int (*first)(void), int (*then)(int)), inline_operand(void), skipped_bytes(void);
volatile int zero;

__asm__(".text\n .globl marked_call, inline_operand\n"
        // Its last jump is indirect, so the pointer to the return address looks like a label.
        ".type marked_call, @function\n marked_call: .cfi_startproc\n"
        "  push %rsi\n .cfi_adjust_cfa_offset 8\n call *%rdi\n"
        "1: pop %rcx\n .cfi_adjust_cfa_offset -8\n mov %eax, %edi\n jmp *%rcx\n"
        "  .cfi_endproc\n .size marked_call, .-marked_call\n"
        ".data\n .p2align 3\n .globl marked_return\n marked_return: .quad 1b\n .text\n"
        ".type take_operand, @function\n take_operand:\n"
        "  pop %rcx\n movzwl (%rcx), %eax\n add $2, %rcx\n jmp *%rcx\n .size take_operand, .-take_operand\n"
        // The operand decodes as a branch to the next instruction, which a new layout drops or widens.
        ".type inline_operand, @function\n inline_operand: .cfi_startproc\n"
        "  call take_operand\n .byte 0x74, 0\n inc %eax\n ret\n"
        "  .cfi_endproc\n .size inline_operand, .-inline_operand\n"
        ".type skip_two, @function\n skip_two: .cfi_startproc\n"
        "  addq $2, (%rsp)\n mov $9, %eax\n ret\n .cfi_endproc\n .size skip_two, .-skip_two\n"
        ".data\n skipper: .quad skip_two\n .text\n"
        ".globl skipped_bytes\n .type skipped_bytes, @function\n skipped_bytes: .cfi_startproc\n"
        "  call *skipper(%rip)\n jmp 1f\n inc %eax\n 1: ret\n"
        "  .cfi_endproc\n .size skipped_bytes, .-skipped_bytes\n");

KEEP int bystander(int x) { return x * 3000 + zero; }
KEEP char *whence(void) { return __builtin_return_address(0); }
KEEP int lies_in(char *address, char *start, char *end) { return address >= start && address < end; }

KEEP int is_called_by_program(void) {
  char *caller = __builtin_return_address(0);
  return caller >= __executable_start && caller < etext;
}
KEEP int asks_text(void) { return is_called_by_program() + zero; }

KEEP __attribute__((section("allocator"))) char *in_own_section(void) { return whence() + zero; }
KEEP char *bounded(void) { return whence() + zero; }

char *volatile returned_to;
KEEP int note_return(void) { returned_to = __builtin_return_address(0); return 5; }

int main(void) {
  printf("%d\n", asks_text());
  printf("%d\n", lies_in(in_own_section(), __start_allocator, __stop_allocator));
  char *running = bounded();
  printf("%d\n", (unsigned long)(running - (char *)bounded) < 64);
  printf("%d ", marked_call(note_return, bystander));
  printf("%d %x\n", returned_to == marked_return, inline_operand());
  printf("%d\n", skipped_bytes());
  return 42;
}
