/* The rows of sparse tables: routing ids, finding rows, and moving them. ps/routing.py and
 * ps/index.py describe each function, and do the same in NumPy. They also vouch for the arguments:
 * ids and row numbers are int64, and row numbers are in range. */

#include "core.h"

#include <string.h>

/* As hashing.mix. */
static inline uint64_t hash_of(int64_t id) {
    uint64_t hash = (uint64_t)id + 0x9e3779b97f4a7c15u;
    hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9u;
    hash = (hash ^ hash >> 27) * 0x94d049bb133111ebu;
    return hash ^ hash >> 31;
}

/* Routing */

static inline size_t owner_of(int64_t id, size_t servers) {
    return (hash_of(id) >> 32) * servers >> 32;
}

/* Numbers the distinct ids in the order in which they first appear. Returns how many there are. */
static size_t number_ids(const Int *ids, size_t count, uint32_t *slots, size_t mask,
                         int64_t *distinct, int64_t *places) {
    size_t found = 0;
    for (size_t at = 0; at < count; at++) {
        int64_t id = ids[at];
        size_t slot = hash_of(id) & mask;
        while (slots[slot] && distinct[slots[slot] - 1] != id)
            slot = (slot + 1) & mask;
        if (!slots[slot])
            distinct[found++] = id, slots[slot] = found;
        places[at] = slots[slot] - 1;
    }
    return found;
}

/* A counting sort by server. `bounds` starts as zeros. `moved` gets each id's new place. */
static void sort_by_server(const int64_t *distinct, size_t found, int64_t *bounds, size_t servers,
                           int64_t *sorted, uint32_t *moved) {
    for (size_t at = 0; at < found; at++)
        moved[at] = bounds[owner_of(distinct[at], servers) + 1]++;
    for (size_t server = 0; server < servers; server++)
        bounds[server + 1] += bounds[server];
    for (size_t at = 0; at < found; at++) {
        moved[at] += bounds[owner_of(distinct[at], servers)];
        sorted[moved[at]] = distinct[at];
    }
}

/* route(ids, distinct, places, bounds) fills the last three. */
static PyObject *route(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    if (!are_arrays(arguments, given))
        return NULL;
    size_t count = SIZE(arguments[0]), servers = SIZE(arguments[3]) - 1, size = 64;
    int64_t *distinct = DATA(arguments[1]), *places = DATA(arguments[2]);
    int64_t *bounds = DATA(arguments[3]);
    while (size < 3 * count)
        size *= 2;
    uint32_t *slots = count >> 32 ? NULL : calloc(size * sizeof *slots + count * sizeof *places, 1);
    if (!slots)
        return PyErr_NoMemory();
    PyThreadState *thread = begin_loop(count);
    int64_t *unsorted = servers > 1 ? (int64_t *)(slots + size) : distinct;
    size_t found = number_ids(DATA(arguments[0]), count, slots, size - 1, unsorted, places);
    if (servers > 1) {
        sort_by_server(unsorted, found, bounds, servers, distinct, slots);
        for (size_t at = 0; at < count; at++)
            places[at] = slots[places[at]];
    } else
        bounds[1] = found;
    free(slots);
    end_loop(thread);
    Py_RETURN_NONE;
}

/* Moving rows */

/* Copies of a fixed size compile to vector moves. A call of memcpy costs more than a short row. */
static inline void copy_row(char *into, const char *from, size_t bytes) {
    size_t at = 0;
    for (; at + 32 <= bytes; at += 32)
        memcpy(into + at, from + at, 32);
    for (; at + 4 <= bytes; at += 4)
        memcpy(into + at, from + at, 4);
    for (; at < bytes; at++)
        into[at] = from[at];
}

KERNEL gather(char *into, const char *table, const int64_t *rows, size_t count, size_t bytes) {
    for (size_t at = 0; at < count; at++) {
        if (at + ROWS_AHEAD < count)
            prefetch_row(table + rows[at + ROWS_AHEAD] * bytes, bytes);
        copy_row(into + at * bytes, table + rows[at] * bytes, bytes);
    }
}

/* take_rows(into, table, rows) */
static PyObject *take_rows(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    if (!are_arrays(arguments, given))
        return NULL;
    PyObject *into = arguments[0], *table = arguments[1], *rows = arguments[2];
    PyThreadState *thread = begin_loop(SIZE(rows));
    gather(DATA(into), DATA(table), DATA(rows), SIZE(rows), WIDTH(table) * ITEMSIZE(table));
    end_loop(thread);
    Py_RETURN_NONE;
}

#define DEFINE_SUM(Type)                                                                           \
    KERNEL sum_##Type(void *into, const void *from, const int64_t *places, size_t count,           \
                      size_t width, bool *is_begun) {                                              \
        for (size_t at = 0; at < count; at++) {                                                    \
            Type *total = (Type *)into + places[at] * width;                                       \
            const Type *row = (const Type *)from + at * width;                                     \
            if (is_begun[places[at]]) {                                                            \
                EACH(i, width) total[i] += row[i];                                                 \
            } else                                                                                 \
                copy_row((char *)total, (const char *)row, width * sizeof(Type));                  \
            is_begun[places[at]] = true;                                                           \
        }                                                                                          \
    }
DEFINE_SUM(Float)
DEFINE_SUM(Double)

/* sum_rows(into, values, places), for float32 and float64. */
static PyObject *sum_rows(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    if (!are_arrays(arguments, given))
        return NULL;
    PyObject *into = arguments[0], *values = arguments[1], *places = arguments[2];
    bool *is_begun = calloc(SIZE(places) + 1, sizeof(bool));
    if (!is_begun)
        return PyErr_NoMemory();
    PyThreadState *thread = begin_loop(SIZE(places));
    (ITEMSIZE(into) == 4 ? sum_Float : sum_Double)(DATA(into), DATA(values), DATA(places),
                                                   SIZE(places), WIDTH(into), is_begun);
    free(is_begun);
    end_loop(thread);
    Py_RETURN_NONE;
}

/* The index */

typedef struct __attribute__((packed)) {
    int64_t id;
    uint32_t stamp; /* 0 for a free row */
} Key;

typedef struct {
    uint32_t *slots;
    Key *keys;
    size_t mask;
} Index;

static inline Index index_of(PyObject *slots, PyObject *keys) {
    return (Index){DATA(slots), DATA(keys), SIZE(slots) - 1};
}

/* A row's number needs fewer bits than a slot has. The rest hold more of its id's hash. */
static inline uint32_t tag_of(Index index, uint64_t hash) { return hash & ~index.mask; }

static inline bool holds(Index index, int64_t row, int64_t id) {
    return index.keys[row].id == id && index.keys[row].stamp;
}

/* The first row in the id's probe sequence with its tag and, if `is_checked`, its key; else -1. */
static inline int64_t probe(Index index, int64_t id, bool is_checked) {
    uint64_t hash = hash_of(id);
    for (size_t slot = hash & index.mask; index.slots[slot]; slot = (slot + 1) & index.mask) {
        uint32_t mark = index.slots[slot] ^ tag_of(index, hash);
        if (mark <= index.mask && (!is_checked || holds(index, mark - 1, id)))
            return (int64_t)mark - 1;
    }
    return -1;
}

/* find_rows(slots, keys, ids, rows, stamp) fills `rows`, and returns how many ids are absent.
 * Slots and keys take a pass each, so that both can be prefetched. */
static PyObject *find_rows(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    uint32_t stamp = PyLong_AsUnsignedLong(arguments[4]);
    if (PyErr_Occurred() || !are_arrays(arguments, 4))
        return NULL;
    Index index = index_of(arguments[0], arguments[1]);
    const Int *ids = DATA(arguments[2]);
    int64_t *rows = DATA(arguments[3]);
    size_t count = SIZE(arguments[2]), absent = 0;
    PyThreadState *thread = begin_loop(count);
    for (size_t at = 0; at < count; at++) {
        if (at + ROWS_AHEAD < count)
            __builtin_prefetch(index.slots + (hash_of(ids[at + ROWS_AHEAD]) & index.mask));
        rows[at] = probe(index, ids[at], false);
    }
    for (size_t at = 0; at < count; at++) {
        if (at + ROWS_AHEAD < count && rows[at + ROWS_AHEAD] >= 0)
            prefetch_row(index.keys + rows[at + ROWS_AHEAD], sizeof(Key));
        if (rows[at] >= 0 && !holds(index, rows[at], ids[at]))
            rows[at] = probe(index, ids[at], true);
        if (rows[at] < 0)
            absent++;
        else if (stamp && index.keys[rows[at]].stamp != stamp)
            index.keys[rows[at]].stamp = stamp;
    }
    end_loop(thread);
    return PyLong_FromSize_t(absent);
}

/* stamp_rows(keys, rows, stamp) */
static PyObject *stamp_rows(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    uint32_t stamp = PyLong_AsUnsignedLong(arguments[2]);
    if (PyErr_Occurred() || !are_arrays(arguments, 2))
        return NULL;
    Key *keys = DATA(arguments[0]);
    const int64_t *rows = DATA(arguments[1]);
    for (size_t at = 0, count = SIZE(arguments[1]); at < count; at++) {
        if (at + ROWS_AHEAD < count)
            prefetch_to_write(&keys[rows[at + ROWS_AHEAD]]);
        keys[rows[at]].stamp = stamp;
    }
    Py_RETURN_NONE;
}

/* insert_rows(slots, keys, rows) */
static PyObject *insert_rows(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    if (!are_arrays(arguments, given))
        return NULL;
    Index index = index_of(arguments[0], arguments[1]);
    const int64_t *rows = DATA(arguments[2]);
    size_t count = SIZE(arguments[2]);
    PyThreadState *thread = begin_loop(count);
    for (size_t at = 0; at < count; at++) {
        if (at + ROWS_AHEAD < count) {
            int64_t later = index.keys[rows[at + ROWS_AHEAD]].id;
            __builtin_prefetch(index.slots + (hash_of(later) & index.mask));
        }
        uint64_t hash = hash_of(index.keys[rows[at]].id);
        size_t slot = hash & index.mask;
        while (index.slots[slot])
            slot = (slot + 1) & index.mask;
        index.slots[slot] = tag_of(index, hash) | (rows[at] + 1);
    }
    end_loop(thread);
    Py_RETURN_NONE;
}

PyMethodDef row_functions[] = {
    FAST(route),      FAST(take_rows),   FAST(sum_rows), FAST(find_rows),
    FAST(stamp_rows), FAST(insert_rows), {NULL},
};
