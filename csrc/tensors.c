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
        PyErr_Clear(); /* as for a sparse tensor, which the ordinary call will refuse */
        return false;
    }
    return found->data && found->device_type == CPU && found->ndim <= MOST_AXES &&
           found->lanes == 1 && found->code <= BOOL && found->bits <= 64 &&
           DTYPES[found->code][found->bits / 8];
}

PyObject *view_by_dlpack(PyObject *capsule, PyObject *tensor, uint64_t *hash) {
    static PyObject *is_neg;
    is_neg = is_neg ? is_neg : PyUnicode_InternFromString("is_neg");
    int is_negated = truth(PyObject_CallMethodNoArgs(tensor, is_neg));
    DLTensor found;
    if (is_negated || !describe(capsule, tensor, &found))
        return is_negated < 0 ? NULL : Py_NewRef(Py_None);
    npy_intp strides[MOST_AXES];
    for (int axis = 0; axis < found.ndim; axis++)
        strides[axis] = found.strides[axis] * (found.bits / 8);
    PyArray_Descr *dtype = PyArray_DescrFromType(DTYPES[found.code][found.bits / 8]);
    PyObject *array =
        PyArray_NewFromDescr(&PyArray_Type, dtype, found.ndim, found.shape, strides,
                             found.data + found.byte_offset, NPY_ARRAY_WRITEABLE, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(tensor)) < 0)
        Py_CLEAR(array);
    *hash = mix(*hash, found.code);
    return array;
}
