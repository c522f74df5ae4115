/* The module rolemaker._core. */

#define IMPORTS_NUMPY
#include "core.h"

#include <sys/syscall.h>

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "rolemaker._core",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"peek_word", peek_word, METH_VARARGS},
                                 {"guard_failed_sends", guard_failed_sends, METH_NOARGS},
                                 FAST(cast),
                                 {NULL}},
};

#if defined(__x86_64__)
#define IS_AMD __builtin_cpu_is("amd")
#else
#define IS_AMD false
#endif

PyMODINIT_FUNC PyInit__core(void) {
    import_array();
    PyObject *module = PyModule_Create(&definition), *kernels = kernel_addresses();
    if (!module || PyModule_AddObjectRef(module, "KERNELS", kernels) < 0 ||
        PyModule_AddObjectRef(module, "IS_AMD", IS_AMD ? Py_True : Py_False) < 0 ||
        PyModule_AddIntConstant(module, "SYS_FUTEX", SYS_futex) < 0 || add_packets(module) < 0 ||
        PyModule_AddFunctions(module, row_functions) < 0 ||
        PyModule_AddFunctions(module, optimizer_functions) < 0 ||
        PyModule_AddType(module, &CallLogType) < 0 ||
        PyModule_AddType(module, &ExecutorType) < 0 || PyModule_AddType(module, &WarmPathType) < 0)
        Py_CLEAR(module);
    Py_XDECREF(kernels);
    return module;
}
