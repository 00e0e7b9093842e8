// What the patches in this folder are applied to.
#include <cstdio>
#include <stdexcept>
#define OPAQUE __attribute__((noipa))

extern "C" {
int total = 100;
OPAQUE int helper(int value) { return value + total; }
OPAQUE long price(long count) { return count * 10 + total; }
OPAQUE int tiny(int a, int b) { return a + b; }
OPAQUE long steps(long n) {
    long inner = n ? steps(n - 1) : 0;
    asm volatile("" : "+r"(inner));
    return inner + 1;
}
OPAQUE double many(long a, long b, long c, long d, long e, long f, long g, long h, double x, double y) {
    return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h + x / y;
}
OPAQUE int risky(int value) {
    if (value == 1) throw std::runtime_error("from the binary");
    return value;
}

// GCC sees which registers this leaves alone, and its caller keeps values in them.
__attribute__((noinline)) long leaf(long a, long b, long c, long d, long e, long f, long g) {
    return a * total + g;
}
OPAQUE double trusting(long n, long step, double scale) {
    double sum = 0;
    for (long i = 0; i < n; i += step) sum += scale * leaf(i, step, n, i, n, step, i + 1);
    return sum;
}
long (*volatile stored)(long) = price;
}

struct Guard {
    ~Guard() { std::printf("unwound\n"); }
};

int main() {
    long direct = price(2);
    std::printf("price %ld %ld\n", direct, stored(3));
    std::printf("tiny %d steps %ld\n", tiny(2, 3), steps(3));
    std::printf("many %g\n", many(1, 2, 3, 4, 5, 6, 7, 8, 1, 4));
    std::printf("trusting %g\n", trusting(5, 2, 0.5));
    for (int value = 1; value < 3; value++) {
        try {
            Guard guard;
            risky(value);
        } catch (const std::exception &error) {
            std::printf("caught %s\n", error.what());
        }
    }
    return 42;
}
