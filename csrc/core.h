/* What the files of rolemaker._core share. docs/architecture.md describes the whole. */

#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL rolemaker_numpy_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

_Static_assert(sizeof(long) == 8 && sizeof(void *) == 8, "schedules hold addresses as int64");

/* An attribute's name as a str, made once. */
#define STR(word)                                                                                  \
    ({                                                                                             \
        static PyObject *name;                                                                     \
        name ? name : (name = PyUnicode_InternFromString(#word));                                  \
    })

/* The truth of a call's result, which it releases, or -1 if the call failed. */
static inline int truth(PyObject *result) {
    int is_true = result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    return is_true;
}

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Where the instances of a class with __slots__ keep one, or -1. Going there directly saves a fifth
 * of a barrier. */
static inline Py_ssize_t slot_offset(PyTypeObject *class, const char *name) {
    PyObject *member = PyDict_GetItemString(class->tp_dict, name);
    if (member && Py_IS_TYPE(member, &PyMemberDescr_Type))
        return ((PyMemberDescrObject *)member)->d_member->offset;
    PyErr_Format(PyExc_TypeError, "%s has no slot %s", class->tp_name, name);
    return -1;
}

/* Taking a cache line over at once, to write, saves a second exchange with the core that had it. */
static inline void prefetch_to_write(const void *line) {
#if defined(__x86_64__)
    __asm__("prefetchw %0" : : "m"(*(const char *)line)); /* GCC would need a flag for it */
#else
    __builtin_prefetch(line, 1);
#endif
}

/* The loader picks the version for the processor that it finds. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define KERNEL __attribute__((target_clones("avx2", "default"))) static void
#else
#define KERNEL static void
#endif

#define EACH(i, count) _Pragma("omp simd") for (size_t i = 0; i < (count); i++)
#define LINE 64

/* call_log.c */

typedef struct CallLog CallLog;
extern PyTypeObject CallLogType;

/* A call begins. Returns the time, for add_call. */
double begin_call(CallLog *self);

/* A call has just ended. A negative `waited` charges it with this thread's waits within it. */
void add_call(CallLog *self, size_t kind, double began, double bytes, double waited);

/* This thread has waited for another process until now. */
void note_wait(double since);

/* kernels.c */

/* How a kernel treats the caches for one array. As in tuning.py, which has the reasons. */
enum { PLAIN, PREFETCHED, CLAIMED, STREAMED };

typedef struct {
    char *start;
    int caching;
} Operand;

typedef void Cast(void *into, const void *from, size_t count);
typedef void Reduce(const Operand *arrays, int sources, int targets, size_t count);
typedef void Divide(void *into, const void *from, double divisor, size_t count);

/* These two are read straight from a schedule's code; see schedule.py. */
typedef struct {
    int64_t array, offset, item, itemsize, caching;
    Cast *cast; /* to the working type from a source, or from it to a target. NULL: the same */
} Span;

typedef struct {
    int64_t size, chunk, itemsize, sources, targets;
    Reduce *reduce;
    Divide *divide;
    Span spans[]; /* the sources, then the targets */
} Combine;

void combine(const Combine *step, const Operand *arrays, size_t count, double divisor);
PyObject *kernel_addresses(void);

/* cast(into, values, address of a Cast), for aligned arrays of one size. */
PyObject *cast(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

/* executor.c */

typedef struct Executor Executor;
extern PyTypeObject ExecutorType;

/* Gives NotImplemented if the members' fingerprints differ. */
PyObject *call_op(Executor *self, PyObject *op, int64_t fingerprint, PyObject *x, PyObject *target,
                  PyObject *out, double divisor);

/* peek_word(pid, address): an int64 of another process, or None if that cannot be read. */
PyObject *peek_word(PyObject *module, PyObject *arguments);

/* mpich_guard.c */

PyObject *guard_failed_sends(PyObject *module, PyObject *nothing);

/* warm_path.c */

extern PyTypeObject WarmPathType;

/* A hash as a dict's key. Recent ones are kept, since a dict finds the same object soonest. */
PyObject *key_for(uint64_t hash);

/* Adds a word to a 64-bit hash, with the multipliers of SplitMix64. */
static inline uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0xbf58476d1ce4e5b9u;
    hash = (hash ^ hash >> 31) * 0x94d049bb133111ebu;
    return hash ^ hash >> 29;
}

/* tensors.c */

/* An array on a tensor's memory, with its kind added to `hash`. None if DLPack cannot give one. */
PyObject *view_by_dlpack(PyObject *capsule, PyObject *tensor, uint64_t *hash);

/* packets.c */

int add_packets(PyObject *module);

/* rows.c and optimizers.c: the parameter server's loops */

extern PyMethodDef row_functions[], optimizer_functions[];

/* A user's array need not be aligned. */
typedef int64_t Int __attribute__((aligned(1)));
typedef float Float __attribute__((aligned(1)));
typedef double Double __attribute__((aligned(1)));

#define ROWS_AHEAD 16 /* how far a loop over scattered rows prefetches */

static inline void prefetch_row(const void *row, size_t bytes) {
    __builtin_prefetch(row);
    for (size_t at = LINE; at < bytes && at < 4 * LINE; at += LINE)
        __builtin_prefetch((const char *)row + at);
    __builtin_prefetch((const char *)row + bytes - 1);
}

/* Whether these are all contiguous arrays. If not, an exception is set. */
static inline bool are_arrays(PyObject *const *objects, Py_ssize_t count) {
    for (Py_ssize_t at = 0; at < count; at++)
        if (!PyArray_Check(objects[at]) || !PyArray_IS_C_CONTIGUOUS((PyArrayObject *)objects[at]))
            return PyErr_SetString(PyExc_TypeError, "a contiguous array was expected"), false;
    return true;
}

#define DATA(array) PyArray_DATA((PyArrayObject *)(array))
#define SIZE(array) ((size_t)PyArray_SIZE((PyArrayObject *)(array)))
#define ITEMSIZE(array) ((size_t)PyArray_ITEMSIZE((PyArrayObject *)(array)))
#define WIDTH(array) ((size_t)PyArray_DIM((PyArrayObject *)(array), 1))
#define FAST(function) {#function, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}

/* Lets other threads run beside a long loop. A short one would spend more on the GIL. */
static inline PyThreadState *begin_loop(size_t count) {
    return count >= 1 << 16 ? PyEval_SaveThread() : NULL;
}

static inline void end_loop(PyThreadState *thread) {
    if (thread)
        PyEval_RestoreThread(thread);
}
