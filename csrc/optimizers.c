/* The built-in optimizers, each in one pass. They give the same bits as the functions in
 * ps/rules.py, and have the same names and coefficients. */

#include "core.h"

#include <tgmath.h>

enum { MOST_STATE = 2, MOST_COEFFICIENTS = 7, TILE_BYTES = 8192 };

typedef struct {
    char *gradient, *values, *into, *state[MOST_STATE];
    const int64_t *rows; /* the table's row for each row of the gradient; NULL if dense */
    size_t count, width;
    double weight, coefficients[MOST_COEFFICIENTS];
} Pass;

/* Each sets the value w from the gradient g, and may change the state s0 and s1. */
#define DECAY(rate) g = (rate) != 0 ? g + (rate) * w : g
#define RULES(X, Type)                                                                             \
    X(Type, add, 0, w += g)                                                                        \
    X(Type, sgd, 0, DECAY(c1); w -= g * c0)                                                        \
    X(Type, momentum, 1, DECAY(c1); s0[i] = s0[i] * c2 + g; w -= s0[i] * c0)                       \
    X(Type, adagrad, 1, DECAY(c1); s0[i] += g * g; w -= c0 * g / (sqrt(s0[i]) + c2))               \
    X(Type, adam, 2, DECAY(c1); s0[i] += c3 * (g - s0[i]); s1[i] += c4 * (g * g - s1[i]);          \
      w = w * c6 - c0 * s0[i] / (sqrt(s1[i] / c5) + c2))                                           \
    X(Type, ftrl, 2, Type before = sqrt(s1[i]); s1[i] += g * g; Type root = sqrt(s1[i]);           \
      s0[i] += g - (root - before) / c0 * w;                                                       \
      Type free = (copysign(c2, s0[i]) - s0[i]) / ((c1 + root) / c0 + c3);                         \
      w = fabs(s0[i]) <= c2 ? 0 : free)

#define DEFINE_RULE(Type, name, slots, ...)                                                        \
    KERNEL name##_##Type(const Pass *pass) {                                                       \
        const double *c = pass->coefficients;                                                      \
        __attribute__((unused)) Type weight = pass->weight, c0 = c[0], c1 = c[1], c2 = c[2],       \
                                     c3 = c[3], c4 = c[4], c5 = c[5], c6 = c[6];                   \
        size_t width = pass->width, bytes = width * sizeof(Type);                                  \
        for (size_t at = 0; at < pass->count; at++) {                                              \
            if (at + ROWS_AHEAD < pass->count) {                                                   \
                size_t later = pass->rows[at + ROWS_AHEAD] * bytes;                                \
                prefetch_row(pass->values + later, bytes);                                         \
                for (int slot = 0; slot < slots; slot++)                                           \
                    prefetch_row(pass->state[slot] + later, bytes);                                \
            }                                                                                      \
            size_t row = pass->rows ? pass->rows[at] * bytes : 0;                                  \
            Type *gradient = (Type *)(pass->gradient + at * bytes);                                \
            Type *values = (Type *)(pass->values + row), *into = (Type *)(pass->into + row);       \
            __attribute__((unused)) Type *s0 = slots > 0 ? (Type *)(pass->state[0] + row) : NULL,  \
                                         *s1 = slots > 1 ? (Type *)(pass->state[1] + row) : NULL;  \
            EACH(i, width) {                                                                       \
                Type g = gradient[i] * weight, w = values[i];                                      \
                __VA_ARGS__;                                                                       \
                into[i] = w;                                                                       \
            }                                                                                      \
        }                                                                                          \
    }
RULES(DEFINE_RULE, Float)
RULES(DEFINE_RULE, Double)

#define DEFINE_ACCUMULATE(Type)                                                                    \
    KERNEL accumulate_##Type(void *total, const void *terms, size_t count) {                       \
        EACH(i, count) ((Type *)total)[i] += ((const Type *)terms)[i];                             \
    }
DEFINE_ACCUMULATE(Float)
DEFINE_ACCUMULATE(Double)

typedef void Kernel(const Pass *pass);

static Kernel *kernel_for(PyObject *name, size_t itemsize, Py_ssize_t slots) {
#define CHOOSE(Type, rule, its_slots, ...)                                                         \
    if (slots == its_slots && PyUnicode_CompareWithASCIIString(name, #rule) == 0)                  \
        return itemsize == sizeof(Float) ? rule##_Float : rule##_Double;
    RULES(CHOOSE, )
    PyErr_Format(PyExc_ValueError, "there is no rule %R with %zd slots", name, slots);
    return NULL;
}

/* The gradients are added to the first in tiles, each of which is still cached for its update. */
static void run_dense(Kernel *kernel, Pass pass, size_t itemsize, Py_ssize_t slots,
                      PyObject *const *gradients, Py_ssize_t count) {
    size_t total = pass.width * itemsize, tile = count > 1 ? TILE_BYTES : total;
    for (size_t at = 0; at < total; at += tile) {
        Pass part = pass;
        part.width = (total - at < tile ? total - at : tile) / itemsize;
        part.gradient += at, part.values += at, part.into += at;
        for (int slot = 0; slot < slots; slot++)
            part.state[slot] += at;
        for (Py_ssize_t other = 1; other < count; other++)
            (itemsize == sizeof(Float) ? accumulate_Float : accumulate_Double)(
                part.gradient, (char *)DATA(gradients[other]) + at, part.width);
        kernel(&part);
    }
}

/* apply_rule(name, coefficients, weight, gradients, arrays, into, rows), for float32 and float64.
 * `gradients` and `arrays` are lists; `arrays` has the values, then the state. The new values go to
 * `into`, which may be the old values' array. With `rows`, there is only one gradient. */
static PyObject *apply_rule(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    PyObject *coefficients = arguments[1], *into = arguments[5], *rows = arguments[6];
    PyObject **gradients = PySequence_Fast_ITEMS(arguments[3]);
    PyObject **arrays = PySequence_Fast_ITEMS(arguments[4]);
    Py_ssize_t count = PySequence_Fast_GET_SIZE(arguments[3]);
    Py_ssize_t slots = PySequence_Fast_GET_SIZE(arguments[4]) - 1;
    if (!are_arrays(gradients, count) || !are_arrays(arrays, slots + 1) || !are_arrays(&into, 1))
        return NULL;
    Kernel *kernel = kernel_for(arguments[0], ITEMSIZE(into), slots);
    if (!kernel || (rows != Py_None && !are_arrays(&rows, 1)))
        return NULL;
    Pass pass = {DATA(gradients[0]), DATA(arrays[0]), DATA(into), .count = 1, .width = SIZE(into)};
    for (int slot = 0; slot < slots; slot++)
        pass.state[slot] = DATA(arrays[1 + slot]);
    pass.weight = PyFloat_AsDouble(arguments[2]);
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(coefficients) && at < MOST_COEFFICIENTS; at++)
        pass.coefficients[at] = PyFloat_AsDouble(PyTuple_GET_ITEM(coefficients, at));
    if (PyErr_Occurred())
        return NULL;
    PyThreadState *thread = begin_loop(SIZE(gradients[0]));
    if (rows == Py_None)
        run_dense(kernel, pass, ITEMSIZE(into), slots, gradients, count);
    else {
        pass.rows = DATA(rows), pass.count = SIZE(rows), pass.width = WIDTH(into);
        kernel(&pass);
    }
    end_loop(thread);
    Py_RETURN_NONE;
}

PyMethodDef optimizer_functions[] = {FAST(apply_rule), {NULL}};
