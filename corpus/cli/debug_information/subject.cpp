// Compiled twice, the second time with SECOND defined, so that a program has two units.

extern "C" int printf(const char *, ...);

#define OUT_OF_LINE __attribute__((noinline))

struct Account {
    long balance;
    int limit;
};

OUT_OF_LINE long settle(Account *account, int amount, int fee);
OUT_OF_LINE void note(long value);
extern volatile long noted;

static inline long clamp(long value, long limit) {
    if (value > limit) {
        note(value);
        return limit;
    }
    return value;
}

// Both units hold a copy, of which the linker keeps one.
template <typename Number> OUT_OF_LINE Number digits(Number value) {
    Number count = 0;
    for (; value != 0; value /= 10) {
        count += clamp(value % 10, 7);
    }
    return count;
}

#ifdef SECOND

volatile long noted;

void note(long value) { noted = noted + value; }

long discarded(long value) {
    for (int round = 0; round < value; round++) {
        note(clamp(value * round, 99));
    }
    return digits(value);
}

static inline long overdraw(Account *account, int amount) {
    long missing = amount - account->balance;
    note(missing);
    if (missing > account->limit) {
        long penalty = missing * 3 + noted % 2;
        note(penalty); // BREAK
        note(penalty + missing);
#ifdef __cpp_exceptions
        if (penalty > 600) {
            throw penalty;
        }
#endif
    }
    return missing;
}

long settle(Account *account, int amount, int fee) {
    long total = digits<long>(amount + fee);
    if (amount > account->balance) {
        int surcharge = amount / 7;
        note(surcharge);
        total += overdraw(account, amount) + surcharge;
    }
    account->balance += total % 3;
    return total;
}

#else

struct Guard {
    int round;
    ~Guard() { note(round); }
};

static OUT_OF_LINE long month(Account *account, int round) {
    Guard guard{round};
    long sum = 0;
    for (int day = 0; day < 4; day++) {
        switch ((round + day) % 6) {
        case 0: sum += settle(account, round * 9, 11); break;
        case 1: sum -= clamp(sum, day); break;
        case 2: sum += digits(sum); break;
        case 3: note(sum); break;
        case 4: sum *= 3; break;
        default: goto done;
        }
    }
done:
    return sum;
}

int main(int count, char **) {
    Account account{500, 100};
    long sum = 0;
    for (int round = 0; round < 40 * count; round++) {
#ifdef __cpp_exceptions
        try {
            sum += month(&account, round);
        } catch (long penalty) {
            sum -= penalty;
        }
#else
        sum += month(&account, round);
#endif
    }
    printf("%ld %ld\n", sum, noted);
    return 42;
}

#endif
