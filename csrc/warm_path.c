/* Stands in for Communicator.call, and repeats a scheduled call without entering Python.
 *
 * It hashes everything about the arguments that a `bind` function may depend on. If the same key
 * has led to a scheduled op before, it runs that. Otherwise it makes the ordinary call. */

#include "core.h"

#include <numpy/arrayscalars.h>

enum { NAME, TIMEOUT, BIND, X, OUT, OPTIONS }; /* the arguments of Communicator.call */
enum { SCHEDULED_OP, SCHEDULED_SIGNATURE };    /* as in communicator.py */

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *parts; /* the constructor's arguments, which keep the objects below alive */
    PyObject *comm, *cold_call, *prepared, *view_tensor, *dlpack_apis, *allocations;
    PyObject *retry; /* the class Retry */
    PyObject *kinds; /* by a call's name, its index in the log */
    CallLog *log;
    Executor *executor;
    PyObject **entered, **finished, **revocation; /* slots of the GroupState */
    PyObject **refusal;                           /* of the Context */
    long long small_int, shared_from;
    int size;
    bool is_busy, is_recording;
    PyObject *key;            /* of the ordinary call that is under way, if it has one */
    PyObject *name, *timeout; /* of the warm call that is under way */
} WarmPath;

PyObject *key_for(uint64_t hash) {
    static struct {
        uint64_t hash;
        PyObject *key;
    } recent[256];
    __auto_type entry = &recent[hash >> 56];
    if (!entry->key || entry->hash != hash) {
        Py_XSETREF(entry->key, PyBytes_FromStringAndSize((char *)&hash, sizeof hash));
        entry->hash = hash;
    }
    return Py_XNewRef(entry->key);
}

static PyObject *array_of_one(int type, const void *number) {
    PyArrayObject *array = (PyArrayObject *)PyArray_SimpleNew(0, NULL, type);
    if (array)
        memcpy(PyArray_DATA(array), number, PyArray_NBYTES(array));
    return (PyObject *)array;
}

static PyObject *as_tensor(WarmPath *self, PyObject *value, uint64_t *hash) {
    PyObject *api = PyDict_GetItem(self->dlpack_apis, (PyObject *)Py_TYPE(value));
    PyObject *viewed = api ? view_by_dlpack(api, value, hash) : Py_NewRef(Py_None);
    if (viewed != Py_None)
        return viewed;
    Py_SETREF(viewed, PyObject_CallOneArg(self->view_tensor, value));
    if (viewed && viewed != Py_None) {
        *hash = mix(*hash, PyObject_Hash(PyTuple_GET_ITEM(viewed, 1)));
        Py_SETREF(viewed, Py_NewRef(PyTuple_GET_ITEM(viewed, 0)));
    }
    return viewed;
}

/* A plain array on the memory of `value`, with its form added to `hash`. None if it has none. */
static PyObject *as_array(WarmPath *self, PyObject *value, uint64_t *hash) {
    PyTypeObject *type = Py_TYPE(value);
    if (type->tp_flags & Py_TPFLAGS_HEAPTYPE) /* as every tensor's is */
        return as_tensor(self, value, hash);
    *hash = mix(*hash, (uintptr_t)type);
    if (type == &PyArray_Type || value == Py_None)
        return Py_NewRef(value);
    if (type == &PyFloat_Type)
        return array_of_one(NPY_DOUBLE, &(double){PyFloat_AS_DOUBLE(value)});
    if (type == &PyBool_Type)
        return array_of_one(NPY_BOOL, &(npy_bool){value == Py_True});
    if (type == &PyLong_Type) {
        int overflow;
        long number = PyLong_AsLongAndOverflow(value, &overflow);
        if (!overflow && -self->small_int < number && number < self->small_int)
            return array_of_one(NPY_LONG, &number);
    }
    return PyArray_IsScalar(value, Number) || PyArray_IsScalar(value, Bool)
               ? PyArray_FromScalar(value, NULL)
               : Py_NewRef(Py_None);
}

static bool is_shared(WarmPath *self, PyArrayObject *array) {
    if (!PyList_GET_SIZE(self->allocations) || PyArray_NBYTES(array) < self->shared_from)
        return false;
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(self->allocations); at++) {
        PyArrayObject *memory = (void *)PyTuple_GET_ITEM(PyList_GET_ITEM(self->allocations, at), 0);
        uintptr_t offset = (uintptr_t)PyArray_DATA(array) - (uintptr_t)PyArray_DATA(memory);
        if (offset < (uintptr_t)PyArray_DIM(memory, 0))
            return true;
    }
    return false;
}

/* Adds x or out to the hash, and sets `viewed`. 0 if it cannot be part of a key. */
static int hash_operand(WarmPath *self, PyObject *value, uint64_t *hash, PyObject **viewed) {
    if (!(*viewed = as_array(self, value, hash)))
        return -1;
    if (*viewed == Py_None)
        return value == Py_None;
    PyArrayObject *array = (PyArrayObject *)*viewed;
    if (!PyArray_ISCARRAY_RO(array) || !PyTypeNum_ISNUMBER(PyArray_TYPE(array)))
        return 0;
    *hash =
        mix(*hash, PyArray_TYPE(array) << 8 | PyArray_NDIM(array) << 1 | PyArray_ISCARRAY(array));
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        *hash = mix(*hash, PyArray_DIM(array, axis));
    if (is_shared(self, array))
        *hash = mix(*hash, (uintptr_t)PyArray_DATA(array));
    return 1;
}

/* As hash_operand, for the list or dict of an all_reduce_many. Its view is a list. */
static int hash_many(WarmPath *self, PyObject *many, uint64_t *hash, PyObject **viewed) {
    bool is_dict = PyDict_CheckExact(many);
    if (!is_dict && !PyList_CheckExact(many) && !PyTuple_CheckExact(many))
        return *viewed = Py_NewRef(Py_None), many == Py_None;
    PyObject *name, *item;
    for (Py_ssize_t at = 0; is_dict && PyDict_Next(many, &at, &name, NULL);) {
        if (!PyUnicode_CheckExact(name))
            return 0;
        *hash = mix(*hash, PyObject_Hash(name));
    }
    if (!(*viewed = is_dict ? PyDict_Values(many) : PySequence_List(many)))
        return -1;
    *hash = mix(*hash, PyList_GET_SIZE(*viewed));
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(*viewed); at++) {
        int has_key = hash_operand(self, PyList_GET_ITEM(*viewed, at), hash, &item);
        if (item)
            PyList_SetItem(*viewed, at, item);
        if (has_key < 1)
            return has_key;
    }
    return 1;
}

static uint64_t hash_overlap(uint64_t hash, PyArrayObject *x, PyArrayObject *out) {
    intptr_t apart = (intptr_t)PyArray_DATA(x) - (intptr_t)PyArray_DATA(out);
    return -PyArray_NBYTES(x) < apart && apart < PyArray_NBYTES(out) ? mix(~hash, apart) : hash;
}

static bool is_usable_timeout(PyObject *timeout) {
    int overflow;
    return timeout == Py_None || (PyFloat_CheckExact(timeout) && PyFloat_AS_DOUBLE(timeout) >= 0) ||
           (PyLong_CheckExact(timeout) && PyLong_AsLongAndOverflow(timeout, &overflow) >= 0);
}

/* Sets the key, unless the call can have none, and the arrays that view x and out. */
static int find_key(WarmPath *self, PyObject *const *arguments, Py_ssize_t count,
                    PyObject **arrays) {
    uint64_t hash = PyObject_Hash(arguments[NAME]);
    if (!is_usable_timeout(arguments[TIMEOUT]))
        return 0;
    bool is_many = X < count && !PyArray_CheckExact(arguments[X]) &&
                   !PyUnicode_CompareWithASCIIString(arguments[NAME], "all_reduce_many");
    for (int at = X; at <= OUT; at++) {
        if (at >= count) {
            arrays[at - X] = Py_NewRef(Py_None);
            continue;
        }
        int has_key =
            (is_many ? hash_many : hash_operand)(self, arguments[at], &hash, &arrays[at - X]);
        if (has_key < 1)
            return has_key;
    }
    if (PyArray_CheckExact(arrays[0]) && PyArray_CheckExact(arrays[1]))
        hash = hash_overlap(hash, (PyArrayObject *)arrays[0], (PyArrayObject *)arrays[1]);
    for (PyObject *const *option = arguments + OPTIONS; option < arguments + count; option++) {
        int overflow;
        if (PyUnicode_CheckExact(*option))
            hash = mix(hash, PyObject_Hash(*option));
        else if (PyLong_CheckExact(*option))
            hash = mix(~hash, PyLong_AsLongAndOverflow(*option, &overflow));
        else if (PyBool_Check(*option))
            hash = mix(hash, (uintptr_t)*option);
        else if (*option != Py_None)
            return 0;
    }
    return (self->key = key_for(hash)) ? 0 : -1;
}

static bool is_group_usable(WarmPath *self) {
    return *self->refusal == Py_None && *self->revocation == Py_None &&
           PyObject_RichCompareBool(*self->entered, *self->finished, Py_EQ);
}

/* Tells the communicator of the exception that is being raised, which then goes on its way. */
static void settle(WarmPath *self) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    PyObject *settled = PyObject_CallMethod(self->comm, "settle", "O", error);
    if (settled)
        PyErr_Restore(type, error, traceback);
    else { /* a second interrupt wins, and the next call revokes the group */
        Py_DECREF(type);
        Py_DECREF(error);
        Py_XDECREF(traceback);
    }
    Py_XDECREF(settled);
}

/* As Communicator._run. */
static PyObject *run(WarmPath *self, PyObject *scheduled, PyObject **arrays, PyObject *out) {
    PyObject *signature = PyTuple_GET_ITEM(scheduled, SCHEDULED_SIGNATURE);
    PyObject *number = PyLong_FromLong(PyLong_AsLong(*self->entered) + 1);
    if (!number)
        return NULL;
    Py_SETREF(*self->entered, number);
    PyObject *result = call_op(self->executor, PyTuple_GET_ITEM(scheduled, SCHEDULED_OP),
                               PyLong_AsLong(PyTuple_GET_ITEM(signature, 0)), arrays[0], arrays[1],
                               out, self->size);
    if (result == Py_NotImplemented)
        Py_SETREF(result, PyObject_CallMethod(self->comm, "disagree", "(O)", signature));
    if (result)
        Py_SETREF(*self->finished, Py_NewRef(*self->entered));
    else
        settle(self);
    return result;
}

/* As payload_bytes in sizes.py, for an array or a number. Negative for anything else. */
static double bytes_of(PyObject *value) {
    if (PyArray_CheckExact(value))
        return PyArray_NBYTES((PyArrayObject *)value);
    if (value == Py_None || PyBool_Check(value))
        return value != Py_None;
    if (PyFloat_CheckExact(value) || PyLong_CheckExact(value))
        return 8;
    if (PyArray_IsScalar(value, Number) || PyArray_IsScalar(value, Bool)) {
        PyObject *array = PyArray_FromScalar(value, NULL);
        double bytes = array ? bytes_of(array) : (PyErr_Clear(), 0);
        Py_XDECREF(array);
        return bytes;
    }
    return -1;
}

/* Runs a call and records it, unless a Retry hands it to the ordinary call, which records it. */
static PyObject *run_recorded(WarmPath *self, PyObject *scheduled, PyObject **arrays,
                              PyObject *out) {
    PyObject *kind = self->is_recording ? PyDict_GetItemWithError(self->kinds, self->name) : NULL;
    double began = begin_call(self->log);
    PyObject *result = run(self, scheduled, arrays, out);
    if (!kind || (!result && PyErr_ExceptionMatches(self->retry)))
        return result;
    PyObject *given = arrays[0] != Py_None ? arrays[0] : arrays[1];
    double bytes = 0;
    if (result && PyList_CheckExact(given)) /* the views of an all_reduce_many */
        for (Py_ssize_t at = 0; at < PyList_GET_SIZE(given); at++)
            bytes += bytes_of(PyList_GET_ITEM(given, at));
    else if (result)
        bytes = bytes_of(given != Py_None ? given : result);
    if (bytes >= 0)
        add_call(self->log, PyLong_AsSize_t(kind), began, bytes, -1);
    else if (truth(PyObject_CallMethod(self->comm, "record", "OdO", kind, began, result)) < 0)
        Py_CLEAR(result); /* only Python can count a tensor or an object that was received */
    return result;
}

/* A run has raised. If that was a Retry, the other members are making the call again. */
static PyObject *resume(WarmPath *self, PyObject *const *arguments, Py_ssize_t count) {
    PyObject *type, *error, *traceback, *result = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    if (!PyErr_GivenExceptionMatches(type, self->retry)) {
        PyErr_Restore(type, error, traceback);
        return NULL;
    }
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *method = PyObject_GetAttrString(error, "resume"), *all[count + 1];
    all[0] = self->cold_call;
    memcpy(all + 1, arguments, count * sizeof *all);
    if (method)
        result = PyObject_Vectorcall(method, all, count + 1, NULL);
    Py_XDECREF(method);
    Py_DECREF(type);
    Py_DECREF(error);
    Py_XDECREF(traceback);
    return result;
}

static PyObject *call(WarmPath *self, PyObject *const *arguments, size_t flags,
                      PyObject *keywords) {
    if (self->is_busy)
        return PyObject_CallMethod(self->comm, "refuse_as_busy", "O", arguments[NAME]);
    self->is_busy = true;
    Py_ssize_t count = PyVectorcall_NARGS(flags);
    PyObject *arrays[2] = {NULL, NULL}, *result = NULL;
    if (find_key(self, arguments, count, arrays) == 0) {
        PyObject *scheduled =
            self->key ? Py_XNewRef(PyDict_GetItemWithError(self->prepared, self->key)) : NULL;
        if (scheduled && is_group_usable(self)) {
            self->name = arguments[NAME], self->timeout = arguments[TIMEOUT];
            result = run_recorded(self, scheduled, arrays, OUT < count ? arguments[OUT] : Py_None);
            self->name = self->timeout = NULL;
            if (!result)
                result = resume(self, arguments, count);
        } else
            result = PyObject_Vectorcall(self->cold_call, arguments, flags, NULL);
        Py_XDECREF(scheduled);
    }
    Py_CLEAR(self->key);
    Py_XDECREF(arrays[0]);
    Py_XDECREF(arrays[1]);
    self->is_busy = false;
    return result;
}

static PyObject **slot(PyObject *object, const char *name) {
    Py_ssize_t offset = slot_offset(Py_TYPE(object), name);
    return offset < 0 ? NULL : (PyObject **)((char *)object + offset);
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    WarmPath *self = (WarmPath *)type->tp_alloc(type, 0);
    PyObject *context, *group;
    if (!self)
        return NULL;
    self->vectorcall = (vectorcallfunc)call, self->parts = Py_NewRef(arguments);
    self->is_recording = true;
    if (!PyArg_ParseTuple(arguments, "OOO!OOO!iOO!LO!LOO!O!", &self->comm, &self->cold_call,
                          &PyDict_Type, &self->prepared, &context, &group, &ExecutorType,
                          &self->executor, &self->size, &self->view_tensor, &PyDict_Type,
                          &self->dlpack_apis, &self->small_int, &PyList_Type, &self->allocations,
                          &self->shared_from, &self->retry, &CallLogType, &self->log, &PyDict_Type,
                          &self->kinds) ||
        !(self->entered = slot(group, "entered")) || !(self->finished = slot(group, "finished")) ||
        !(self->revocation = slot(group, "revocation")) ||
        !(self->refusal = slot(context, "refusal")))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void destroy(WarmPath *self) {
    Py_DECREF(self->parts);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject WarmPathType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "rolemaker._core.WarmPath",
    .tp_basicsize = sizeof(WarmPath),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(WarmPath, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_members =
        (PyMemberDef[]){
            {"key", T_OBJECT, offsetof(WarmPath, key), READONLY},
            {"name", T_OBJECT, offsetof(WarmPath, name), READONLY},
            {"timeout", T_OBJECT, offsetof(WarmPath, timeout), READONLY},
            {"is_recording", T_BOOL, offsetof(WarmPath, is_recording), 0},
            {NULL},
        },
};
