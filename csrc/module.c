/* The module rolemaker._core. */

#define IMPORTS_NUMPY
#include "core.h"

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "rolemaker._core", .m_size = -1};

PyMODINIT_FUNC PyInit__core(void) {
    import_array();
    return PyModule_Create(&definition);
}
