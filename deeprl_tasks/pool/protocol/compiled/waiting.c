/* Linux and macOS can sleep on a word of shared memory. Windows can only within one process, so it uses events. */
#include <Python.h>

#include "waiting.h"

static _Atomic uint32_t bells_named;

#ifdef _WIN32

#include <winsock2.h>

int open_bell(Bell *bell, _Atomic uint32_t *word, uint64_t *name) {
    if (!*name) *name = (uint64_t)GetCurrentProcessId() << 32 | ++bells_named;
    char text[40];
    snprintf(text, sizeof text, "deeprl_tasks-%llx", (unsigned long long)*name);
    *bell = (Bell){word, (uintptr_t)CreateEventA(NULL, FALSE, FALSE, text)};
    if (!bell->handle) PyErr_SetFromWindowsErr(0);
    return bell->handle != 0;
}

void close_bell(Bell *bell) {
    if (bell->handle) CloseHandle((HANDLE)bell->handle);
}

/* An event stays set until it has woken someone, so a ring between these two calls is not lost. */
void sleep_on(Bell *bell, uint32_t value, int64_t duration) {
    if (*bell->word == value) WaitForSingleObject((HANDLE)bell->handle, (DWORD)(duration / MILLISECONDS));
}

void ring(Bell *bell) {
    for (; bell; bell = bell->next) SetEvent((HANDLE)bell->handle);
}

int64_t now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * SECONDS + ticks.QuadPart % rate.QuadPart * SECONDS / rate.QuadPart;
}

void yield_core(void) { SwitchToThread(); }
int present_core(void) { return -1; }

int is_hung_up(intptr_t pipe) {
    WSAPOLLFD watched = {(SOCKET)pipe, POLLRDNORM};
    return WSAPoll(&watched, 1, 0) > 0 && watched.revents & ~POLLRDNORM;
}

#else

#include <poll.h>
#include <sched.h>
#include <time.h>

int open_bell(Bell *bell, _Atomic uint32_t *word, uint64_t *name) {
    if (!*name) *name = 1u << bells_named++ % 32;
    *bell = (Bell){word, *name};
    return 1;
}

void close_bell(Bell *bell) {}

int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECONDS + time.tv_nsec;
}

void yield_core(void) { sched_yield(); }

/* macOS reports nothing unless it is asked for POLLIN. */
int is_hung_up(intptr_t pipe) {
    struct pollfd watched = {(int)pipe, POLLIN};
    return poll(&watched, 1, 0) > 0 && watched.revents & ~POLLIN;
}

#ifdef __APPLE__

/* These have no header. libc++ waits with them, and the public `os_sync_wait_on_address` needs macOS 14.4. */
int __ulock_wait(uint32_t operation, void *word, uint64_t value, uint32_t microseconds);
int __ulock_wake(uint32_t operation, void *word, uint64_t unused);
enum { COMPARE_AND_WAIT_SHARED = 3, WAKE_ALL = 0x100 };

void sleep_on(Bell *bell, uint32_t value, int64_t duration) {
    __ulock_wait(COMPARE_AND_WAIT_SHARED, (void *)bell->word, value, (uint32_t)(duration / MICROSECONDS));
}

void ring(Bell *bell) { __ulock_wake(COMPARE_AND_WAIT_SHARED | WAKE_ALL, (void *)bell->word, 0); }
int present_core(void) { return -1; }

#else

#include <linux/futex.h>
#include <sys/syscall.h>

void sleep_on(Bell *bell, uint32_t value, int64_t duration) {
    int64_t until = now() + duration;
    struct timespec time = {until / SECONDS, until % SECONDS};
    syscall(SYS_futex, bell->word, FUTEX_WAIT_BITSET, value, &time, NULL, bell->handle);
}

/* In one call, since the first worker to wake may take this process's core. */
void ring(Bell *bell) {
    uint32_t bits = 0;
    for (Bell *each = bell; each; each = each->next) bits |= each->handle;
    syscall(SYS_futex, bell->word, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, bits);
}

int present_core(void) { return sched_getcpu(); }

#endif
#endif
