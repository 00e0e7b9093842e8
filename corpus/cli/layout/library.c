// A library whose functions print what dladdr calls them, from each of their branches.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#define KEEP __attribute__((noipa))

KEEP static int tell(int value) {
  Dl_info found = {0};
  dladdr(__builtin_return_address(0), &found);
  printf("%s tells %d\n", found.dli_sname ? found.dli_sname : "nobody", value);
  return value;
}

KEEP static int unexported(int n) { return tell(n) + 1; }

// Weak, as the inline functions of C++ are.
KEEP __attribute__((weak)) int branches(int n) {
  if (n % 3 == 0) n += tell(1);
  if (n % 2 == 0) n += 3 * tell(2);
  return n + unexported(n);
}

void *address_of_branches(void) { return branches; }

#ifdef __GLIBC__
KEEP int old_version(int n) { return n ? tell(10) + 1 : tell(11) + 2; }
KEEP int new_version(int n) { return n ? tell(20) + 1 : tell(21) + 2; }
__asm__(".symver old_version, versioned@OLD\n .symver new_version, versioned@@NEW");

static volatile int is_unusual;
static void *choose(void) { return is_unusual ? (tell(0), (void *)old_version) : unexported; }
int chosen(int n) __attribute__((ifunc("choose")));
#endif
