// Goes wrong, in the way that its argument names, when `first` or `second` does not lie where it was
// linked. It learns that through the kernel's words, so no analysis of the file can tell.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#define KEEP __attribute__((noipa))

// Whether the kernel saw the system call of this function come from the first code of the program.
#define AT_HOME(name)                                                                              \
  KEEP int name(void) {                                                                            \
    char text[256] = "", *end;                                                                     \
    FILE *file = fopen("/proc/self/syscall", "r");                                                 \
    long size = 0, number = fileno(file);                                                          \
    __asm__ volatile("syscall" : "+a"(size) : "D"(number), "S"(text), "d"(255) : "rcx", "r11", "memory"); \
    fclose(file);                                                                                  \
    return strtoul(strrchr(text, ' '), &end, 16) < strtoul(getenv("CODE_END"), &end, 16);          \
  }
AT_HOME(first)
AT_HOME(second)

KEEP int innocent(int value) { return value * 3; }

int main(int count, char **arguments) {
  int home = first() + second(), way = count > 1 ? arguments[1][0] : 0;
  if (way == 'i' && getchar() != 'y') home = 2;
  // The instrumented copy must get through training.
  if (way == 'h' && home < 2 && access("trained", F_OK) == 0) pause();
  if (way == 'c' && home < 2) abort();
  if (way == 'n') printf("%s %d %ld ", arguments[0], getpid(), (long)clock());
  FILE *file = fopen("trained", "w");
  fprintf(file, "%d", home);
  printf("home %d of %d\n", home, innocent(count));
}
