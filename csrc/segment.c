/* Keeping a segment's members in step: signals, waits and the check-in. */

#include "segment.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SPIN_FOR_OTHER_CORES 30e-6 /* seconds, where members share cores */
#define SPINS_WITH_GIL 4096        /* some microseconds, within which most waits end */

void release_gil(Executor *self) {
    if (self->released)
        return;
    PyObject *awake_until = PyObject_GetAttr(self->messenger, STR(awake_until));
    self->must_drive_mpi = awake_until && PyObject_IsTrue(awake_until);
    Py_XDECREF(awake_until);
    self->released = PyEval_SaveThread();
}

void take_gil(Executor *self) {
    if (self->released)
        PyEval_RestoreThread(self->released);
    self->released = NULL;
}

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Reading its own line would fetch that back from the members who are reading it. */
static inline bool has_reached(Executor *self, int member, int64_t step) {
    return member == self->index || atomic_load_explicit(&line_of(self, member, step)->counter,
                                                         memory_order_acquire) >= step;
}

static inline bool shares_cores(Executor *self) { return self->spin == 0; }

void publish_step(Executor *self) {
    int64_t step = ++self->step, core = shares_cores(self) ? sched_getcpu() + 1 : 0;
    if (core != self->core)
        self->members[self->index].core = self->core = core;
    atomic_store_explicit(&line_of(self, self->index, step)->counter, step, memory_order_release);
}

void ring_bell(Executor *self) {
    uint32_t armed = atomic_load(&self->header->bell);
    if (armed & 1 && atomic_compare_exchange_strong(&self->header->bell, &armed, armed + 1))
        syscall(SYS_futex, &self->header->bell, FUTEX_WAKE, INT_MAX);
}

/* Whether all who are behind are on other cores. Then a yield could only run those who wait too. */
static bool are_all_elsewhere(Executor *self, int64_t step) {
    int64_t own = sched_getcpu() + 1;
    for (int member = 0; member < self->count; member++) {
        int64_t core = atomic_load_explicit(&self->members[member].core, memory_order_relaxed);
        if ((core == own || !core) && !has_reached(self, member, step))
            return false;
    }
    return true;
}

int wait_for(Executor *self, int member, int64_t step, bool is_for_all) {
    for (int spins = shares_cores(self) ? 1 : SPINS_WITH_GIL; spins; spins--)
        if (has_reached(self, member, step))
            return 0;
    release_gil(self);
    double began = now();
    self->waiting_since = self->waiting_since ? self->waiting_since : began;
    while (!has_reached(self, member, step)) {
        double waited = now() - began;
        if (waited < self->spin ||
            (is_for_all && waited < SPIN_FOR_OTHER_CORES && are_all_elsewhere(self, step)))
            relax();
        else if (waited < self->patience && !self->must_drive_mpi)
            sched_yield();
        else { /* deadlines, reports and sleeping are Python's */
            take_gil(self);
            if (status_of(PyObject_CallMethod(self->segment, "wait_at_length", "il", member, step)))
                return -1;
        }
    }
    return 0;
}

int wait_for_all(Executor *self) {
    for (int member = 0; member < self->count; member++)
        if (!has_reached(self, member, self->step) && wait_for(self, member, self->step, true) < 0)
            return -1;
    return 0;
}

int arrive(Executor *self, int64_t fingerprint, int64_t tag, int64_t length, char *x,
           uint64_t *tags) {
    Line *own = line_of(self, self->index, self->step + 1);
    own->fingerprint = fingerprint, own->tag = tag, own->length = length, own->x = x;
    publish_step(self);
    self->waiting_since = 0;
    int status = wait_for_all(self);
    if (self->waiting_since)
        note_wait(self->waiting_since);
    if (status < 0)
        return -1;
    prefetch_to_write(line_of(self, self->index, self->step + 1)); /* while the caller works */
    ring_bell(self); /* only now, or each arrival would wake every sleeper */
    bool is_agreed = true, is_tagged = true;
    uint64_t hash = 0;
    for (int member = 0; member < self->count; member++) {
        const Line *line = line_of(self, member, self->step);
        int64_t shown = line == own ? tag : line->tag;
        is_agreed &= line == own || line->fingerprint == fingerprint;
        is_tagged &= shown != 0;
        hash = mix(hash, shown);
    }
    *tags = is_tagged ? hash | 1 : 0;
    take_gil(self);
    return is_agreed;
}

int confirm(Executor *self) {
    atomic_thread_fence(memory_order_seq_cst); /* behind all that this member read or marked */
    if (!atomic_load(&self->header->given_up))
        return 0;
    take_gil(self);
    return status_of(PyObject_CallMethod(self->segment, "confirm", NULL));
}
