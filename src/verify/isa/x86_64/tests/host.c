//! Runs code on given registers, flags and memory, for `host.rs`.
//
// Each request on standard input is answered with the same structure on standard output. The trap
// flag stops the CPU after every instruction, so nothing runs but the given bytes, wherever they
// jump. Signal handlers load and read the registers, on a stack of their own.

#define _GNU_SOURCE
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { CODE = 0x20000000, SCRATCH = 0x30000000, PAGE = 4096, TRAP_FLAG = 0x100 };

static struct {
    uint64_t registers[16], flags, rip;
    // Execution stops after this many steps, or when it leaves the first `size` bytes of the code.
    uint64_t steps, size;
    uint64_t has_faulted;
    uint8_t code[256], memory[PAGE];
} state;

static const int SLOTS[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                              REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                              REG_R12, REG_R13, REG_R14, REG_R15};
static sigjmp_buf finished;
static volatile sig_atomic_t is_running;

static void on_signal(int number, siginfo_t *info, void *context) {
    greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
    (void)info;
    if (!is_running) {
        is_running = 1;
        for (int i = 0; i < 16; i++)
            saved[SLOTS[i]] = state.registers[i];
        saved[REG_EFL] = state.flags | TRAP_FLAG;
        saved[REG_RIP] = state.rip;
        return;
    }
    if (number == SIGTRAP && --state.steps > 0 && (uint64_t)saved[REG_RIP] - CODE < state.size)
        return;
    // `popf` may have turned alignment checks on, and the kernel leaves them on for a handler.
    __asm__ volatile("lea -128(%%rsp), %%rsp; push $0; popf; lea 128(%%rsp), %%rsp" ::: "cc", "memory");
    for (int i = 0; i < 16; i++)
        state.registers[i] = saved[SLOTS[i]];
    state.flags = saved[REG_EFL];
    state.rip = saved[REG_RIP];
    state.has_faulted = number != SIGTRAP;
    is_running = 0;
    siglongjmp(finished, 1);
}

// Makes the vector and x87 registers depend on the scratch page alone, and enters the handler.
static void start(void) {
    static _Alignas(64) uint32_t initial[PAGE] = {[6] = 0x1f80};
    if (__builtin_cpu_supports("avx"))
        __asm__ volatile("xrstor %0" ::"m"(initial), "a"(0xe7), "d"(0));
    __asm__ volatile("fninit\n"
                     ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
                     "movdqu 16*\\n(%0), %%xmm\\n\n"
                     ".endr\n"
                     ".irp n,0,1,2,3,4,5,6\n"
                     "fildl 8*\\n(%0)\n"
                     ".endr\n"
                     "ud2" ::"r"((uint64_t)SCRATCH) : "memory");
}

static void *map_page(uint64_t address, int protection) {
    return mmap((void *)address, PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

int main(void) {
    static char stack[1 << 17];
    if (map_page(CODE, PROT_READ | PROT_WRITE) != (void *)CODE ||
        map_page(SCRATCH, PROT_READ | PROT_WRITE) != (void *)SCRATCH ||
        sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL))
        return 1;
    struct sigaction action = {.sa_sigaction = on_signal,
                               .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER};
    const int signals[] = {SIGTRAP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
    for (int i = 0; i < 5; i++)
        sigaction(signals[i], &action, NULL);
    setvbuf(stdin, NULL, _IONBF, 0);
    static char output[2 * PAGE];
    setvbuf(stdout, output, _IOFBF, sizeof output);
    while (fread(&state, sizeof state, 1, stdin) == 1) {
        if (mprotect((void *)CODE, PAGE, PROT_READ | PROT_WRITE))
            return 1;
        memcpy((void *)CODE, state.code, sizeof state.code);
        if (mprotect((void *)CODE, PAGE, PROT_READ | PROT_EXEC))
            return 1;
        memcpy((void *)SCRATCH, state.memory, PAGE);
        if (!sigsetjmp(finished, 0))
            start();
        memcpy(state.memory, (void *)SCRATCH, PAGE);
        fwrite(&state, sizeof state, 1, stdout);
        fflush(stdout);
    }
    return 0;
}
