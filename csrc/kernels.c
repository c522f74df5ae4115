/* Element-wise loops that give NumPy's bits, and the one step that strings them together. */

#include "core.h"

#include <string.h>

/* The loader picks the version for the processor that it finds. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define KERNEL __attribute__((target_clones("avx2", "default"))) static void
#else
#define KERNEL static void
#endif

#define LINE 64
#define RUN 128 /* bytes at a time; 64 was a quarter slower */

/* Taking a line over at once, to write, saves a second exchange with the core that had it. */
static inline void prefetch(const char *run, bool will_write) {
    for (int at = 0; at < RUN; at += LINE) {
        const char *line = run + at;
        if (!will_write)
            __builtin_prefetch(line);
        else
#if defined(__x86_64__)
            __asm__("prefetchw %0" : : "m"(*line)); /* GCC would need a flag for it */
#else
            __builtin_prefetch(line, 1);
#endif
    }
}

/* Asking for memory ahead moves a quarter more than memcpy does. Short runs do not ask, since they
 * would take lines that other members are about to write. */
static inline size_t prefetch_distance(size_t bytes) { return bytes >= 4096 ? 1024 : 0; }

#define EACH(i, count) _Pragma("omp simd") for (size_t i = 0; i < (count); i++)

/* Types have NumPy's short names, which count bytes. h2 is bfloat16. */
typedef uint8_t b1, u1;
typedef uint16_t u2, f2, h2;
typedef uint32_t u4;
typedef uint64_t u8;
typedef int8_t i1;
typedef int16_t i2;
typedef int32_t i4;
typedef int64_t i8;
typedef float f4;
typedef double f8;

static inline f4 float_of(u4 bits) { return (union { u4 bits; f4 value; }){bits}.value; }
static inline u4 bits_of(f4 value) { return (union { f4 value; u4 bits; }){value}.bits; }

/* Without a branch, so that the loops below become vector code. */
static inline u4 choose(bool condition, u4 yes, u4 no) {
    return no ^ ((yes ^ no) & -(u4)condition);
}

static inline f4 from_half(f2 half) {
    i4 size = half & 0x7fff;
    u4 normal = (size << 13) + (choose(size >= 0x7c00, 255 - 31, 127 - 15) << 23);
    u4 subnormal = bits_of(size * 0x1p-24f), sign = (u4)(half >> 15) << 31;
    return float_of(sign | choose(size < 0x400, subnormal, normal));
}

static inline f2 to_half(f4 value) {
    i4 size = bits_of(value) & 0x7fffffff;
    /* Beside 0.5 a float has the spacing of a subnormal half, so the addition does the rounding. */
    u4 half = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    u4 normal = (size - ((127u - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    half = choose(size >= (127 - 14) << 23, normal, half);
    half = choose(size >= (127 + 16) << 23, 0x7c00, half);
    half = choose(size > 0x7f800000, 0x7e00 | (size >> 13 & 0x3ff), half);
    return half | bits_of(value) >> 31 << 15;
}

static inline h2 to_bfloat(f4 value) {
    u4 bits = bits_of(value);
    return choose(value != value, 0x7fc0, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Integers are added and multiplied without a sign, where wrapping round is defined. */
#define INTEGER(X, type, wide)                                                                     \
    X(add, type, (wide)a + (wide)b) X(multiply, type, (wide)a * (wide)b)                           \
    X(minimum, type, a < b ? a : b) X(maximum, type, a > b ? a : b)
#define FLOAT(X, type)                                                                             \
    X(add, type, a + b) X(multiply, type, a * b)                                                   \
    X(minimum, type, (a < b) | (a != a) ? a : b) X(maximum, type, (a > b) | (a != a) ? a : b)
#define BINARIES(X)                                                                                \
    INTEGER(X, i1, u4) INTEGER(X, i2, u4) INTEGER(X, i4, u4) INTEGER(X, i8, u8)                    \
    INTEGER(X, u1, u4) INTEGER(X, u2, u4) INTEGER(X, u4, u4) INTEGER(X, u8, u8)                    \
    FLOAT(X, f4) FLOAT(X, f8)                                                                      \
    X(logical_or, b1, (a | b) != 0) X(logical_and, b1, (a != 0) & (b != 0))

#define CASTS(X)                                                                                   \
    X(f2, f4, from_half(a)) X(f4, f2, to_half(a))                                                  \
    X(h2, f4, float_of((u4)a << 16)) X(f4, h2, to_bfloat(a))                                       \
    X(b1, i8, a != 0) X(i1, i8, a) X(i2, i8, a) X(i4, i8, a)                                       \
    X(u1, u8, a) X(u2, u8, a) X(u4, u8, a)                                                         \
    X(b1, f8, a != 0) X(i4, f8, a) X(i8, f8, a) X(f4, f8, a) X(f8, f4, a)

/* One pass over all the arrays, a run at a time. A target may lie exactly on a source. */
#define FOLD(type, result, length, first, source)                                                  \
    prefetch(arrays[source] + at + ahead, false);                                                  \
    EACH(i, length) {                                                                              \
        type a = (first)[i], b = ((type *)(arrays[source] + at))[i];                               \
        total[i] = (result);                                                                       \
    }
#define REDUCE_RUN(type, result, length)                                                           \
    {                                                                                              \
        type total[length];                                                                        \
        prefetch(arrays[0] + at + ahead, false);                                                   \
        FOLD(type, result, length, (type *)(arrays[0] + at), 1)                                    \
        for (int source = 2; source < sources; source++) {                                         \
            FOLD(type, result, length, total, source)                                              \
        }                                                                                          \
        for (int target = sources; target < sources + targets; target++) {                         \
            type *into = (type *)(arrays[target] + at);                                            \
            prefetch((char *)into + ahead, true);                                                  \
            EACH(i, length) into[i] = total[i];                                                    \
        }                                                                                          \
    }
#define DEFINE_BINARY(name, type, result)                                                          \
    KERNEL name##_##type(char *const *arrays, int sources, int targets, size_t count) {            \
        size_t at = 0, bytes = count * sizeof(type), ahead = prefetch_distance(bytes);             \
        for (; at + RUN <= bytes; at += RUN)                                                       \
            REDUCE_RUN(type, result, RUN / sizeof(type))                                           \
        for (ahead = 0; at < bytes; at += sizeof(type))                                            \
            REDUCE_RUN(type, result, 1)                                                            \
    }
#define DEFINE_CAST(source, target, result)                                                        \
    KERNEL source##_##target(void *into, const void *from, size_t count) {                         \
        EACH(i, count) {                                                                           \
            source a = ((const source *)from)[i];                                                  \
            ((target *)into)[i] = (result);                                                        \
        }                                                                                          \
    }
#define DEFINE_DIVIDE(type)                                                                        \
    KERNEL divide_##type(void *into, const void *from, double divisor, size_t count) {             \
        EACH(i, count) ((type *)into)[i] = ((const type *)from)[i] / (type)divisor;                \
    }

BINARIES(DEFINE_BINARY)
CASTS(DEFINE_CAST)
DEFINE_DIVIDE(f4)
DEFINE_DIVIDE(f8)

PyObject *kernel_addresses(void) {
#define ENTRY(first, second, result) {#first " " #second, first##_##second},
    static const struct {
        const char *name;
        void *address;
    } kernels[] = {BINARIES(ENTRY) CASTS(ENTRY) ENTRY(divide, f4, ) ENTRY(divide, f8, )};
    PyObject *addresses = PyDict_New();
    for (size_t at = 0; addresses && at < sizeof kernels / sizeof *kernels; at++) {
        PyObject *address = PyLong_FromVoidPtr(kernels[at].address);
        if (!address || PyDict_SetItemString(addresses, kernels[at].name, address) < 0)
            Py_CLEAR(addresses);
        Py_XDECREF(address);
    }
    return addresses;
}

KERNEL copy(char *into, const char *from, size_t bytes) {
    size_t at = 0, ahead = prefetch_distance(bytes);
    for (; at + RUN <= bytes; at += RUN) {
        prefetch(from + at + ahead, false);
        prefetch(into + at + ahead, true);
        EACH(i, RUN) into[at + i] = from[at + i];
    }
    memcpy(into + at, from + at, bytes - at);
}

/* Casts and division take passes of their own, over tiles that stay in the first-level cache. */
#define TILE_BYTES 4096

static void combine_tile(const Combine *step, char *const *starts, size_t at, size_t count,
                         double divisor) {
    _Alignas(LINE) char totals[TILE_BYTES], widened[TILE_BYTES];
    char *total = NULL;
    for (int index = 0; index < step->sources + step->targets; index++) {
        const Span *span = &step->spans[index];
        char *place = starts[index] + at * span->itemsize;
        if (index < step->sources) {
            char *terms = !span->cast ? place : total ? widened : totals;
            if (span->cast)
                span->cast(terms, place, count);
            if (total)
                step->reduce((char *[]){total, terms, totals}, 2, 1, count);
            total = total ? totals : terms;
            continue;
        }
        if (index == step->sources && step->divide) {
            step->divide(totals, total, divisor, count);
            total = totals;
        }
        if (span->cast)
            span->cast(place, total, count);
        else if (place != total)
            copy(place, total, count * step->itemsize);
    }
}

void combine(const Combine *step, char *const *starts, size_t count, double divisor) {
    bool is_one_pass = !step->divide;
    for (int index = 0; index < step->sources + step->targets; index++)
        is_one_pass &= !step->spans[index].cast;
    if (is_one_pass && step->sources > 1)
        step->reduce(starts, step->sources, step->targets, count);
    else {
        size_t tile = is_one_pass ? count : TILE_BYTES / (size_t)step->itemsize;
        for (size_t at = 0; at < count; at += tile)
            combine_tile(step, starts, at, count - at < tile ? count - at : tile, divisor);
    }
}
