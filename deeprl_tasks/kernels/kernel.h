/* What all extensions share. The C files of each kernel's folder make one, `_compiled`. The file that defines
   its module says `#define IMPORTS_NUMPY` first, and ends in `KERNEL_MODULE`. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL deeprl_tasks_ARRAY_API
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#define ARRAY(object) ((PyArrayObject *)(object))

/* The interned string for a name, which is made on first use: `PyObject_GetAttr(layer, NAME(env))`. */
#define NAME(name)                                                \
    ({                                                            \
        static PyObject *interned;                                \
        interned ? interned : (interned = PyUnicode_InternFromString(#name)); \
    })

typedef PyObject *CFunction(PyObject *module, PyObject *const *args, Py_ssize_t nargs);

#define FAST_METHOD "deeprl_tasks.kernels._compiled.FastMethod"

/* See fast_method.c. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    /* `originals` has the class's own method or property for each name that the kernel stands in for. */
    PyObject *layer, *name, *function, *originals;
    /* If `function` is a `partial` of a `FUNCTION`: its code, module and bound arguments, to call it directly. */
    CFunction *code;
    PyObject *module, *bound;
    /* The class that the kernel was chosen for. It is only compared, so it is borrowed. */
    PyTypeObject *kind;
    /* The version of the class at the latest check of it. Python changes that with any of its attributes. */
    unsigned int class_version;
} FastMethod;

static inline int has_checked_class(FastMethod *method) {
    return method->class_version && method->class_version == Py_TYPE(method->layer)->tp_version_tag;
}

/* Whether `object` is an array of numbers whose bytes can be copied as they are. */
static inline int is_plain_array(PyObject *object) {
    return PyArray_CheckExact(object) && PyArray_ISCARRAY_RO(ARRAY(object)) && PyArray_ISNUMBER(ARRAY(object));
}

/* Raises TypeError unless a function got `expected` arguments. */
static inline int has_arguments(Py_ssize_t found, Py_ssize_t expected) {
    if (found != expected) PyErr_Format(PyExc_TypeError, "Expected %zd arguments, but found %zd.", expected, found);
    return found == expected;
}

/* An entry for `KERNEL_MODULE`: a `CFunction`. */
#define FUNCTION(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

/* Defines the extension, with these `FUNCTION`s. */
#define KERNEL_MODULE(...)                                                                         \
    static PyMethodDef functions[] = {__VA_ARGS__, {NULL}};                                        \
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_compiled", NULL, -1, functions};     \
    PyMODINIT_FUNC PyInit__compiled(void) {                                                        \
        import_array();                                                                            \
        return PyModule_Create(&definition);                                                       \
    }
