/* The layout of a segment, and one member's view of it. */

#pragma once

#include "core.h"

#include <stdatomic.h>

/* The segment's first line, as in segment.py. */
typedef struct {
    _Alignas(128) _Atomic uint32_t bell;
    _Atomic int64_t given_up;
} Header;

/* What a member shows for a step, as in segment.py. Only a check-in sets more than the counter. */
typedef struct {
    _Alignas(128) _Atomic int64_t counter;
    int64_t fingerprint, tag, length;
    char *x; /* the address of its input, for a Pull */
} Line;

typedef struct {
    Line lines[2]; /* for even steps, and for odd ones */
    _Atomic int64_t is_writing;
    _Atomic int64_t core; /* on which it last ran, plus 1 */
} Member;

struct Executor {
    PyObject_HEAD
    PyObject *areas, *segment, *messenger;
    Header *header;
    Member *members;
    int count, index, parity;
    Py_ssize_t slot_stride;
    double spin, patience; /* seconds: until it yields, and until Python takes the wait over */
    double waiting_since;  /* in a check-in that has outlasted its first spins, else 0 */
    int64_t step, core;
    PyThreadState *released; /* while this thread does not hold the GIL */
    bool must_drive_mpi;
};

static inline Line *line_of(Executor *self, int member, int64_t step) {
    return &self->members[member].lines[step & 1];
}

/* For the result of a call that is made for its effect. */
static inline int status_of(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : -1;
}

#define NEVER INT64_MAX /* as a step: only an error ends the wait */

/* segment.c. Each may release the GIL, and holds it again if it fails. */

void release_gil(Executor *self);
void take_gil(Executor *self);
void publish_step(Executor *self);
void ring_bell(Executor *self);
int wait_for(Executor *self, int member, int64_t step, bool is_for_all);
int wait_for_all(Executor *self);
int confirm(Executor *self);

/* 1 if all show the same fingerprint, and then `tags` stands for everyone's, or is 0 if any is. */
int arrive(Executor *self, int64_t fingerprint, int64_t tag, int64_t length, char *x,
           uint64_t *tags);
