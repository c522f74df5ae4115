/* Element-wise loops that give NumPy's bits, and the one step that strings them together. */

#include "core.h"

#include <string.h>
#if defined(__x86_64__)
#include <emmintrin.h>
#endif

/* The loader picks the version for the processor that it finds. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define KERNEL __attribute__((target_clones("avx2", "default"))) static void
#else
#define KERNEL static void
#endif

#define LINE 64
#define RUN 128 /* bytes at a time; 64 was a quarter slower */

#define EACH(i, count) _Pragma("omp simd") for (size_t i = 0; i < (count); i++)

/* Short runs do not look ahead, since they would take lines that others are about to write. */
static inline size_t prefetch_distance(size_t bytes) { return bytes >= 4096 ? 1024 : 0; }

static inline void before_reading(Operand array, size_t at) {
    for (int line = 0; array.caching == PREFETCHED && line < RUN; line += LINE)
        __builtin_prefetch(array.start + at + line);
}

/* Storing a byte as it is takes its line from the writer. Other readers may do the same. */
static inline void after_reading(Operand array, size_t at, size_t bytes) {
    for (size_t line = 0; array.caching == CLAIMED && line < bytes; line += LINE) {
        char *byte = array.start + at + line;
        __atomic_store_n(byte, __atomic_load_n(byte, __ATOMIC_RELAXED), __ATOMIC_RELAXED);
    }
}

static inline void before_writing(Operand array, size_t at) {
    for (int line = 0; array.caching == PREFETCHED && line < RUN; line += LINE)
        prefetch_to_write(array.start + at + line);
}

/* Stores a run past the caches, if that is asked for and can be done. */
static inline bool streams(Operand array, size_t at, const void *run) {
#if defined(__x86_64__)
    if (array.caching == STREAMED && (uintptr_t)array.start % sizeof(__m128i) == 0) {
        for (size_t i = 0; i < RUN / sizeof(__m128i); i++)
            _mm_stream_si128((__m128i *)(array.start + at) + i, _mm_loadu_si128((__m128i *)run + i));
        return true;
    }
#endif
    return false;
}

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
#define RUN_OF(type, array) ((type *)(arrays[array].start + at))
#define FOLD(type, result, length, first, source)                                                  \
    before_reading(arrays[source], at + ahead);                                                    \
    EACH(i, length) {                                                                              \
        type a = (first)[i], b = RUN_OF(type, source)[i];                                          \
        total[i] = (result);                                                                       \
    }                                                                                              \
    after_reading(arrays[source], at, sizeof total);
#define REDUCE_RUN(type, result, length)                                                           \
    {                                                                                              \
        type total[length];                                                                        \
        before_reading(arrays[0], at + ahead);                                                     \
        FOLD(type, result, length, RUN_OF(type, 0), 1)                                             \
        after_reading(arrays[0], at, sizeof total);                                                \
        for (int source = 2; source < sources; source++) {                                         \
            FOLD(type, result, length, total, source)                                              \
        }                                                                                          \
        for (int target = sources; target < sources + targets; target++) {                         \
            if (sizeof total == RUN && streams(arrays[target], at, total))                         \
                continue;                                                                          \
            type *into = RUN_OF(type, target);                                                     \
            before_writing(arrays[target], at + ahead);                                            \
            EACH(i, length) into[i] = total[i];                                                    \
        }                                                                                          \
    }
#define DEFINE_BINARY(name, type, result)                                                          \
    KERNEL name##_##type(const Operand *arrays, int sources, int targets, size_t count) {          \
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

KERNEL copy(Operand into, Operand from, size_t bytes) {
    size_t at = 0, ahead = prefetch_distance(bytes);
    for (; at + RUN <= bytes; at += RUN) {
        before_reading(from, at + ahead);
        before_writing(into, at + ahead);
        if (!streams(into, at, from.start + at)) {
            EACH(i, RUN) into.start[at + i] = from.start[at + i];
        }
        after_reading(from, at, RUN);
    }
    memcpy(into.start + at, from.start + at, bytes - at);
}

/* Casts and division take passes of their own, over tiles that stay in the first-level cache. */
#define TILE_BYTES 4096

static void combine_tile(const Combine *step, const Operand *arrays, size_t at, size_t count,
                         double divisor) {
    _Alignas(LINE) char totals[TILE_BYTES], widened[TILE_BYTES];
    Operand total = {NULL};
    for (int index = 0; index < step->sources + step->targets; index++) {
        const Span *span = &step->spans[index];
        Operand array = {arrays[index].start + at * span->itemsize, arrays[index].caching};
        if (index < step->sources) {
            Operand terms = array;
            if (span->cast) {
                terms = (Operand){total.start ? widened : totals};
                span->cast(terms.start, array.start, count);
                after_reading(array, 0, count * span->itemsize);
            }
            if (total.start)
                step->reduce((Operand[]){total, terms, {totals}}, 2, 1, count);
            total = total.start ? (Operand){totals} : terms;
            continue;
        }
        if (index == step->sources && step->divide) {
            step->divide(totals, total.start, divisor, count);
            total = (Operand){totals};
        }
        if (span->cast) {
            span->cast(array.start, total.start, count);
            after_reading(total, 0, count * step->itemsize);
        } else if (array.start != total.start)
            copy(array, total, count * step->itemsize);
    }
}

void combine(const Combine *step, const Operand *arrays, size_t count, double divisor) {
    bool is_one_pass = !step->divide, has_streamed = false;
    for (int index = 0; index < step->sources + step->targets; index++) {
        is_one_pass &= !step->spans[index].cast;
        has_streamed |= arrays[index].caching == STREAMED;
    }
    if (is_one_pass && step->sources > 1)
        step->reduce(arrays, step->sources, step->targets, count);
    else {
        size_t tile = is_one_pass ? count : TILE_BYTES / (size_t)step->itemsize;
        for (size_t at = 0; at < count; at += tile)
            combine_tile(step, arrays, at, count - at < tile ? count - at : tile, divisor);
    }
    if (has_streamed) /* no other barrier orders those stores */
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
