// Code that a rewrite may run in two places. Each line that ends in STOP gets a breakpoint.

#include <stdio.h>

#define APART __attribute__((noipa))

volatile long seen;

// Its labels keep their addresses, so its old body does the work.
APART long interpret(const unsigned char *code) {
    static const int distances[] = {&&add - &&add, &&scale - &&add, &&done - &&add};
    long value = 1;
    goto *(&&add + distances[*code++]);
add:
    seen = value += 3; // STOP
    goto *(&&add + distances[*code++]);
scale:
    seen = value *= 5; // STOP
    goto *(&&add + distances[*code++]);
done:
    return value;
}

// No jump fits over it, so calls through a pointer run its old body.
APART int tiny(int value) { return value; }
int (*volatile to_tiny)(int) = tiny;

APART long leaf(long value) {
    seen = value; // STOP
    if (value & 1)
        seen = 3 * value; // STOP
    return value + 41;
}

APART void count(void) { seen = seen + 1; }
void (*to_count)(void) = count;

APART void rarely(int round) {
    if (round == 1000) {
        seen = round * 7; // STOP
        puts("never");
    }
    seen = round;
}

APART void left_twin(long value) {
    seen = value ^ 0x55; // STOP
}
APART void right_twin(long value) { seen = value ^ 0x55; }

int main(int words, char **arguments) {
    const unsigned char code[] = {0, 1, 1, 0, 1, 2};
    long sum = interpret(code);
    for (int round = 0; round < 20 * words; round++) {
        sum += tiny(round) + to_tiny(round) + leaf(round);
        seen = sum;
        to_count(); // STOP
        sum += leaf(sum);
        rarely(round);
    }
    left_twin(sum);
    if (words > 9)
        right_twin(sum);
    printf("%ld\n", sum);
    return 0;
}
