/* Element-wise loops that give the same bits as NumPy, and the Combine step that runs them. */

#include "core.h"

#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>
#define VECTOR 32 /* bytes */
#else
#define VECTOR 16
#endif

#define RUN 128 /* bytes at a time; 64 was a quarter slower */

#define UNROLLED(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

/* A short step does not prefetch ahead: it would take lines that others are about to write. */
static inline size_t prefetch_distance(size_t bytes) { return bytes >= 4096 ? 1024 : 0; }

static inline void before_reading(Operand array, size_t at) {
    for (int line = 0; array.caching == PREFETCHED && line < RUN; line += LINE)
        __builtin_prefetch(array.start + at + line);
}

/* Storing a byte back unchanged moves its cache line out of the writer's cache into this core's.
 * Other readers may do the same at the same time, which is harmless. */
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

static inline bool is_streamed(Operand array) {
    return array.caching == STREAMED && (uintptr_t)array.start % 16 == 0;
}

/* Stores a vector past the caches, where the processor can. */
#if defined(__x86_64__)
#define STREAM(into, vector)                                                                       \
    ({                                                                                             \
        union { Vector whole; __m128i halves[2]; } parts = {vector};                               \
        _mm_stream_si128((__m128i *)(into), parts.halves[0]);                                      \
        _mm_stream_si128((__m128i *)(into) + 1, parts.halves[1]);                                  \
    })
#else
#define STREAM(into, vector) (*(into) = (vector))
#endif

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
    /* Near 0.5, floats are spaced like subnormal halves, so the addition does the rounding. */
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

/* Ops on vectors a and b. Integers are added and multiplied as unsigned, so that they may wrap. */
#define SELECT(condition)                                                                          \
    (Vector)(((condition) & (__typeof__(condition))a) | (~(condition) & (__typeof__(condition))b))
#define INTEGER(X, type, wrapping)                                                                 \
    X(add, type, wrapping, a + b) X(multiply, type, wrapping, a * b)                               \
    X(minimum, type, type, SELECT(a < b)) X(maximum, type, type, SELECT(a > b))
#define FLOAT(X, type)                                                                             \
    X(add, type, type, a + b) X(multiply, type, type, a * b)                                       \
    X(minimum, type, type, SELECT((a < b) | (a != a)))                                             \
    X(maximum, type, type, SELECT((a > b) | (a != a)))
#define BINARIES(X)                                                                                \
    INTEGER(X, i1, u1) INTEGER(X, i2, u2) INTEGER(X, i4, u4) INTEGER(X, i8, u8)                    \
    INTEGER(X, u1, u1) INTEGER(X, u2, u2) INTEGER(X, u4, u4) INTEGER(X, u8, u8)                    \
    FLOAT(X, f4) FLOAT(X, f8)                                                                      \
    X(logical_or, b1, u1, (Vector)((a | b) != 0) & 1)                                              \
    X(logical_and, b1, u1, (Vector)((a != 0) & (b != 0)) & 1)

#define CASTS(X)                                                                                   \
    X(f2, f4, from_half(a)) X(f4, f2, to_half(a))                                                  \
    X(h2, f4, float_of((u4)a << 16)) X(f4, h2, to_bfloat(a))                                       \
    X(b1, i8, a != 0) X(i1, i8, a) X(i2, i8, a) X(i4, i8, a)                                       \
    X(u1, u8, a) X(u2, u8, a) X(u4, u8, a)                                                         \
    X(b1, f8, a != 0) X(i4, f8, a) X(i8, f8, a) X(f4, f8, a) X(f8, f4, a)

/* One pass over all the arrays, a run at a time. A target may lie exactly on a source. */
#define VECTORS_OF(array) ((Vector *)(arrays[array].start + at))
#define REDUCE_RUN(element, result, width, count)                                                  \
    {                                                                                              \
        typedef element Vector __attribute__((vector_size(width), aligned(1), may_alias));         \
        Vector totals[count];                                                                      \
        before_reading(arrays[0], at + ahead);                                                     \
        UNROLLED(i, count) totals[i] = VECTORS_OF(0)[i];                                           \
        after_reading(arrays[0], at, sizeof totals);                                               \
        for (int source = 1; source < sources; source++) {                                         \
            before_reading(arrays[source], at + ahead);                                            \
            UNROLLED(i, count) {                                                                   \
                Vector a = totals[i], b = VECTORS_OF(source)[i];                                   \
                totals[i] = (result);                                                              \
            }                                                                                      \
            after_reading(arrays[source], at, sizeof totals);                                      \
        }                                                                                          \
        for (int target = sources; target < sources + targets; target++) {                         \
            Vector *into = VECTORS_OF(target);                                                     \
            before_writing(arrays[target], at + ahead);                                            \
            if (sizeof totals == RUN && is_streamed(arrays[target])) {                             \
                UNROLLED(i, count) STREAM(into + i, totals[i]);                                    \
            } else {                                                                               \
                UNROLLED(i, count) into[i] = totals[i];                                            \
            }                                                                                      \
        }                                                                                          \
    }
#define DEFINE_BINARY(name, type, element, result)                                                 \
    KERNEL name##_##type(const Operand *arrays, int sources, int targets, size_t count) {          \
        size_t at = 0, bytes = count * sizeof(type), ahead = prefetch_distance(bytes);             \
        for (; at + RUN <= bytes; at += RUN)                                                       \
            REDUCE_RUN(element, result, VECTOR, RUN / VECTOR)                                      \
        for (ahead = 0; at < bytes; at += sizeof(type))                                            \
            REDUCE_RUN(element, result, sizeof(type), 1)                                           \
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
#define ENTRY(first, second, ...) {#first " " #second, first##_##second},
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

PyObject *cast(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (!are_arrays(arguments, 2))
        return NULL;
    Cast *kernel = PyLong_AsVoidPtr(arguments[2]);
    PyThreadState *thread = begin_loop(SIZE(arguments[0]));
    kernel(DATA(arguments[0]), DATA(arguments[1]), SIZE(arguments[0]));
    end_loop(thread);
    Py_RETURN_NONE;
}

KERNEL copy(Operand into, Operand from, size_t bytes) {
    typedef char Vector __attribute__((vector_size(VECTOR), aligned(1), may_alias));
    size_t at = 0, ahead = prefetch_distance(bytes);
    for (; at + RUN <= bytes; at += RUN) {
        Vector *target = (Vector *)(into.start + at), *source = (Vector *)(from.start + at);
        before_reading(from, at + ahead);
        before_writing(into, at + ahead);
        if (is_streamed(into)) {
            UNROLLED(i, RUN / VECTOR) STREAM(target + i, source[i]);
        } else {
            UNROLLED(i, RUN / VECTOR) target[i] = source[i];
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
    if (has_streamed) /* a release store does not order streaming stores */
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
