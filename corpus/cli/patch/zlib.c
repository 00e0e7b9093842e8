// Replaces one function of zlib and hooks another.
#include <stdio.h>

const char *__real_zlibVersion(void);
static int deflations;

void before_deflate(void *stream, int flush) { deflations += flush == 4; }

const char *zlibVersion(void) {
    static char text[64];
    snprintf(text, sizeof text, "%s after %d", __real_zlibVersion(), deflations);
    return text;
}
