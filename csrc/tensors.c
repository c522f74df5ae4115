/* Views a torch tensor through DLPack's table of C functions, which recent versions have. That
 * takes a fifth as long as Tensor.numpy(). The layouts are those of DLPack 1.x. */

#include "core.h"

enum { CPU = 1, MOST_AXES = 32 };
enum { INT, UINT, FLOAT, BFLOAT = 4, BOOL = 6 };

typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides; /* in elements */
    uint64_t byte_offset;
} DLTensor;

typedef struct {
    uint32_t major, minor;
    void *unused[4];
    int (*describe)(void *tensor, DLTensor *out);
} DLPackExchangeAPI;

/* By DLPack's code, and by the bytes of an element. A complex tensor is left out, since DLPack does
 * not say whether it is a conjugated view. bfloat16 shows as int16, as in buffers.py. */
static const char DTYPES[][9] = {
    [INT] = {[1] = 'b', [2] = 'h', [4] = 'i', [8] = 'l'},
    [UINT] = {[1] = 'B', [2] = 'H', [4] = 'I', [8] = 'L'},
    [FLOAT] = {[2] = 'e', [4] = 'f', [8] = 'd'},
    [BFLOAT] = {[2] = 'h'},
    [BOOL] = {[1] = '?'},
};

static bool describe(PyObject *capsule, PyObject *tensor, DLTensor *found) {
    const DLPackExchangeAPI *api = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!api || api->major != 1 || !api->describe || api->describe(tensor, found) < 0) {
        PyErr_Clear(); /* the ordinary call will say what is wrong */
        return false;
    }
    return found->device_type == CPU && found->ndim <= MOST_AXES && found->lanes == 1 &&
           found->code <= BOOL && found->bits <= 64 && DTYPES[found->code][found->bits / 8];
}

/* The tensor's storage, or None if the values cannot be read straight from it. The array must keep
 * the storage alive rather than the tensor, since another thread may give the tensor a new one. */
static PyObject *storage_of(PyObject *tensor) {
    int is_negated = truth(PyObject_CallMethodNoArgs(tensor, STR(is_neg)));
    if (is_negated)
        return is_negated < 0 ? NULL : Py_NewRef(Py_None);
    PyObject *storage = PyObject_CallMethodNoArgs(tensor, STR(untyped_storage));
    int has_memory = storage ? truth(PyObject_CallMethodNoArgs(storage, STR(data_ptr))) : -1;
    if (has_memory < 0 && !PyErr_ExceptionMatches(PyExc_RuntimeError))
        Py_CLEAR(storage);
    else if (has_memory < 1) {
        PyErr_Clear();
        Py_XSETREF(storage, Py_NewRef(Py_None));
    }
    return storage;
}

PyObject *view_by_dlpack(PyObject *capsule, PyObject *tensor, uint64_t *hash) {
    DLTensor found;
    PyObject *storage = storage_of(tensor);
    if (storage && storage != Py_None && !describe(capsule, tensor, &found))
        Py_SETREF(storage, Py_NewRef(Py_None));
    if (!storage || storage == Py_None)
        return storage;
    npy_intp strides[MOST_AXES];
    for (int axis = 0; axis < found.ndim; axis++)
        strides[axis] = found.strides[axis] * (found.bits / 8);
    PyObject *array =
        PyArray_New(&PyArray_Type, found.ndim, found.shape, DTYPES[found.code][found.bits / 8],
                    strides, found.data + found.byte_offset, 0, NPY_ARRAY_WRITEABLE, NULL);
    PyObject *dtype = array ? PyObject_GetAttr(tensor, STR(dtype)) : NULL;
    *hash = mix(*hash, (uintptr_t)dtype); /* DLPack takes torch.uint4 and its kin for uint8 */
    if (!dtype || PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(storage)) < 0)
        Py_CLEAR(array);
    Py_XDECREF(dtype);
    Py_DECREF(storage);
    return array;
}
