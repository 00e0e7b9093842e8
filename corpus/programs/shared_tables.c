// Jump tables and labels that other code sees too, and a callee that returns although one function
// ends in a call to it.
//@ build gcc: gcc -O2
//@ build gcc-fixed: gcc -O2 -fno-pic -no-pie
//@ build clang-fixed: clang -O2 -fno-pic -no-pie -fuse-ld=lld
//@ moved: checksum passes_label main
#include <error.h>
#include <stdio.h>
#define KEEP __attribute__((noipa, noinline, used))

// A label that was loaded from the table goes to a callee, and is compared later.
void *last;
KEEP void record(void *label) { last = label; }
KEEP int passes_label(unsigned i) {
  static void *const table[] = {&&a, &&b, &&c, &&d};
  void *label = table[i & 3];
  record(label);
  goto *label;
a: return last == &&a ? 10 : -1;
b: return last == &&b ? 11 : -2;
c: return last == &&c ? 12 : -3;
d: return last == &&d ? 13 : -4;
}

// `error` returns in `checksum`, which then reads code, and does not in `die`.
KEEP __attribute__((aligned(2048))) int subject(int x) { return x * x * 7 + x / 3 + 1; }
KEEP __attribute__((aligned(2048))) void die(void) { error(1, 0, "fatal"); }
void quiet(void) {}
KEEP unsigned checksum(const unsigned char *bytes) {
  error(0, 0, "checking");
  unsigned sum = 0;
  for (int i = 0; i < 16; i++) sum = sum * 31 + bytes[i];
  return sum;
}

int either_table(long index, int second), editable(int index);
void edit(void);
#define FUNCTION(name, body) \
  ".text\n .globl " name "\n .type " name ", @function\n" name ": .cfi_startproc\n" body \
  "  .cfi_endproc\n .size " name ", .-" name "\n"
__asm__(
    // The second table's address reaches the load only through the call.
    FUNCTION("either_table",
             "  lea 8f(%rip), %rdx\n test %esi, %esi\n je 5f\n lea 9f(%rip), %rdx\n call returns\n"
             "5: movslq (%rdx,%rdi,4), %rax\n add %rdx, %rax\n jmp *%rax\n"
             "1: mov $1, %eax\n ret\n 2: mov $2, %eax\n ret\n 3: mov $3, %eax\n ret\n 4: mov $4, %eax\n ret\n")
    ".section .rodata\n .p2align 2\n 8: .long 1b - 8b, 2b - 8b\n 9: .long 3b - 9b, 4b - 9b\n"
    FUNCTION("returns", "  ret\n")
    FUNCTION("ends_in_call", "  call returns\n")
    // The program edits this table.
    FUNCTION("editable",
             "  cmp $1, %edi\n ja 3f\n mov %edi, %eax\n lea 9f(%rip), %rdx\n"
             "  movslq (%rdx,%rax,4), %rax\n add %rdx, %rax\n jmp *%rax\n"
             "1: mov $1, %eax\n ret\n 2: mov $2, %eax\n ret\n 3: xor %eax, %eax\n ret\n")
    FUNCTION("edit", "  mov 9f+4(%rip), %eax\n mov %eax, 9f(%rip)\n ret\n")
    ".data\n .p2align 2\n 9: .long 1b - 9b, 2b - 9b\n .text\n");

int main(void) {
  error_print_progname = quiet;
  for (unsigned i = 0; i < 4; i++) printf("%d\n", passes_label(i));
  printf("%d %x\n", subject(5), checksum((void *)subject));
  printf("%d %d\n", either_table(0, 0), either_table(0, 1));
  printf("%d\n", editable(0));
  edit();
  printf("%d\n", editable(0));
  return 42;
}
