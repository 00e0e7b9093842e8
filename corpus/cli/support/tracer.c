// Preloaded into a program, single-steps it and appends each step that touches the executable to
// the file that TRACE names: two link-time addresses, with 0 for an address in another file.
#define _GNU_SOURCE
#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static unsigned long bias, start, end, previous;
static int trace;

static void on_step(int number, siginfo_t *info, void *context) {
  unsigned long address = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] - bias;
  unsigned long step[2] = {previous, address >= start && address < end ? address : 0};
  if ((step[0] || step[1]) && write(trace, step, sizeof step) != sizeof step) abort();
  previous = step[1];
}

// The executable comes first.
static int find_code(struct dl_phdr_info *file, size_t size, void *unused) {
  bias = file->dlpi_addr;
  for (int index = 0; index < file->dlpi_phnum; index++) {
    const Elf64_Phdr *segment = &file->dlpi_phdr[index];
    if (segment->p_type == PT_LOAD && segment->p_flags & PF_X)
      start = end ? start : segment->p_vaddr, end = segment->p_vaddr + segment->p_memsz;
  }
  return 1;
}

__attribute__((constructor)) static void begin(void) {
  unsetenv("LD_PRELOAD");
  trace = open(getenv("TRACE"), O_WRONLY | O_CREAT | O_TRUNC | O_APPEND, 0600);
  dl_iterate_phdr(find_code, NULL);
  sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_step, .sa_flags = SA_SIGINFO}, NULL);
  __asm__ volatile("pushf\n orl $0x100, (%rsp)\n popf");
}
