// Replaces one function of CPython and hooks another. The program says at its end that both ran.
#include <stdio.h>
#include <stdlib.h>

typedef struct Object Object;
Object *__real_PyUnicode_Concat(Object *, Object *);
long PyObject_Size(Object *);
int __cxa_atexit(void (*)(void *), void *, void *);

static long concatenated, sorted;

Object *PyUnicode_Concat(Object *left, Object *right) {
    concatenated++;
    return __real_PyUnicode_Concat(left, right);
}

// For --before PyList_Sort=before_sort.
void before_sort(Object *list) { sorted += PyObject_Size(list); }

static void report(void *unused) {
    if (concatenated > 0 && sorted > 0 && getenv("PATCH_REPORT")) puts("both patches ran");
}

__attribute__((constructor)) static void start(void) { __cxa_atexit(report, NULL, NULL); }
