/* Waiting and waking between processes. This is all that the extensions do differently on each system. */
#include <stdatomic.h>
#include <stdint.h>

/* Times are in nanoseconds. */
#define MICROSECONDS 1000LL
#define MILLISECONDS 1000000LL
#define SECONDS 1000000000LL

/* What one process sleeps on, and others ring. Each process has its own copy. */
typedef struct Bell {
    /* In shared memory. It is changed before each ring, and several bells may have the same. */
    _Atomic uint32_t *word;
    /* The sleeper's bit in a futex, or on Windows its event. */
    uintptr_t handle;
    struct Bell *next;
} Bell;

/* `name` is in shared memory, and the first process to open the bell chooses it. Returns 0 with an error set. */
int open_bell(Bell *bell, _Atomic uint32_t *word, uint64_t *name);
void close_bell(Bell *bell);
/* Sleeps unless the word differs from `value`. It may return early. */
void sleep_on(Bell *bell, uint32_t value, int64_t duration);
/* Rings this bell and those that follow it by `next`, which must have the same word. */
void ring(Bell *bell);

/* A clock that all processes share. */
int64_t now(void);
void yield_core(void);
/* -1 on systems other than Linux, whose way of moving processes this serves. */
int present_core(void);
/* Whether the other end has closed this pipe or socket. */
int is_hung_up(intptr_t pipe);
