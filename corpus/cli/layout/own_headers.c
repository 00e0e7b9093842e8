// Ends with 42 if it finds its program headers in every way, and can unwind through them.
#define _GNU_SOURCE
#include <execinfo.h>
#include <link.h>
#include <sys/auxv.h>

extern const Elf64_Ehdr __ehdr_start;
char zeros[20000];

int main(int count, char **arguments) {
  // This is also how Linux before 5.18 works out what it tells the program.
  const Elf64_Phdr *headers = (const void *)((const char *)&__ehdr_start + __ehdr_start.e_phoff);
  if (headers != (const void *)getauxval(AT_PHDR)) return 1;
  for (int i = 0; i < __ehdr_start.e_phnum; i++) {
    const Elf64_Phdr *header = &headers[i];
    if (header->p_type != PT_LOAD || header->p_offset != 0) continue;
    const char *bias = (const char *)&__ehdr_start - header->p_vaddr;
    if (bias + headers[0].p_vaddr != (const char *)headers) return 2;
  }
  void *frames[8];
  return backtrace(frames, 8) < 3 ? 3 : 42 + zeros[count];
}
