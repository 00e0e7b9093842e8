// Uses library.c through the linker and through dlsym.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int branches(int), versioned(int), chosen(int);
void *address_of_branches(void);

int main(void) {
  for (int n = 0; n < 4; n++) printf("%d\n", branches(n));
  Dl_info found = {0};
  dladdr(branches, &found);
  printf("%s is the same: %d %d %d\n", found.dli_sname, address_of_branches() == branches,
         dlsym(RTLD_DEFAULT, "branches") == branches, found.dli_saddr == branches);
#ifdef __GLIBC__
  int (*old)(int) = dlvsym(RTLD_DEFAULT, "versioned", "OLD");
  for (int n = 0; n < 2; n++) printf("%d\n", versioned(n) + 100 * old(n) + 10000 * chosen(n));
  printf("%d %d\n", !dlvsym(RTLD_DEFAULT, "branches", "NEW"),
         dlsym(RTLD_DEFAULT, "versioned") == versioned);
#endif
}
