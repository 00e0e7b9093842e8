// Every kind of symbol. It is compiled twice with -fcommon, with and without -DOTHER.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define LISTED(name, value) __attribute__((used, section("listed"))) static int name = value

#ifdef OTHER
long common[100];
int initialised = 5;
int overridden(void) { return 2; }
__attribute__((visibility("hidden"))) int hidden(void) { return 3; }
LISTED(second, 20);
__attribute__((constructor(200))) static void middle(void) { puts("constructor 200"); }
__attribute__((destructor(200))) static void late(void) { puts("destructor 200"); }

void oldest(void) { puts("fragment"); }
__asm__(".pushsection .init, \"ax\"; call oldest@plt; .popsection;"
        ".pushsection .fini, \"ax\"; call oldest@plt; .popsection");

static int chosen(void) { return 4; }
static void *choose(void) { return chosen; }
int indirect(void) __attribute__((ifunc("choose")));
void *address_of_indirect(void) { return indirect; }
void *address_of_puts(void) { return puts; }
#else
long common[1];
long after_common;
int initialised;
__attribute__((weak)) int overridden(void) { return 1; }
__attribute__((weak)) int absent(void);
__attribute__((visibility("hidden"))) int hidden(void);
int indirect(void);
void *address_of_indirect(void), *address_of_puts(void);
void *volatile pointers[] = {indirect, puts};
LISTED(first, 100);
extern int __start_listed[], __stop_listed[];

__attribute__((constructor)) static void last(int count) { printf("constructor, %d\n", count); }
__attribute__((constructor(101))) static void early(void) { puts("constructor 101"); }
__attribute__((destructor)) static void soon(void) { puts("destructor"); }
static void at_end(void) { puts("atexit"); }
static void in_child(void) { _exit(9); }

__attribute__((target_clones("avx2", "default"))) static int cloned(int n) { return 3 * n; }

int other_start(void) { return 7; }

int main(int count, char **arguments) {
  atexit(at_end);
  long *volatile all = common;
  for (int i = 0; i < 100; i++) all[i] = 1;
  printf("%ld %d %d %d %d\n", after_common, initialised, overridden(), absent ? 1 : 0, hidden());
  printf("%d %d %d\n", indirect(), pointers[0] == address_of_indirect(), pointers[1] == address_of_puts());
  printf("%d %d\n", cloned(count), (int)(((__int128)count << 100) / ((__int128)(count + 1) << 90)));
  int sum = 0, status;
  for (int *item = __start_listed; item < __stop_listed; item++) sum += *item;
  pthread_atfork(0, 0, in_child);
  if (!fork()) _exit(1);
  wait(&status);
  printf("%d %d\n", sum, WEXITSTATUS(status));
  exit(42);
}
#endif
