/* What all extensions share. The C files of a folder make one. The file that defines its module says
   `#define IMPORTS_NUMPY` first, and ends in `EXTENSION`.

   They need no GIL, because they keep their state in the env or the pool that they work on. As with the Python
   that they replace, only one thread may use that env or pool at a time. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL deeprl_tasks_ARRAY_API
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>
#include <stdatomic.h>

#define ARRAY(object) ((PyArrayObject *)(object))

/* The interned string for a name, which is made on first use: `PyObject_GetAttr(layer, NAME(env))`. */
#define NAME(name) NAME_AT(__COUNTER__, #name)
#define NAME_AT(place, text) interned(place + Py_BUILD_ASSERT_EXPR(place < NAMES_IN_A_FILE), text)
enum { NAMES_IN_A_FILE = 96 };

static inline PyObject *interned(int place, const char *text) {
    static _Atomic(PyObject *) names[NAMES_IN_A_FILE];
    PyObject *name = names[place];
    if (!name) names[place] = name = PyUnicode_InternFromString(text);
    return name;
}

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

static inline int is_false(PyObject *flag) { return flag == Py_False || flag == PyArrayScalar_False; }

static inline int is_double(PyObject *number) {
    return PyFloat_CheckExact(number) || Py_IS_TYPE(number, &PyDoubleArrType_Type);
}

/* Raises TypeError unless a function got `expected` arguments. */
static inline int has_arguments(Py_ssize_t found, Py_ssize_t expected) {
    if (found != expected) PyErr_Format(PyExc_TypeError, "Expected %zd arguments, but found %zd.", expected, found);
    return found == expected;
}

static inline PyObject *new_module(PyModuleDef *definition, PyTypeObject *const *types) {
    PyObject *module = PyModule_Create(definition);
    for (; module && types && *types; types++)
        if (PyModule_AddType(module, *types) < 0) Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0) Py_CLEAR(module);
#endif
    return module;
}

#define TYPES(...) ((PyTypeObject *[]){__VA_ARGS__, NULL})
#define FUNCTION(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

/* Defines the module, with these `TYPES` or NULL, and these `FUNCTION`s or {NULL}. */
#define EXTENSION(types, ...)                                                                  \
    static PyMethodDef functions[] = {__VA_ARGS__, {NULL}};                                    \
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_compiled", NULL, -1, functions}; \
    PyMODINIT_FUNC PyInit__compiled(void) {                                                    \
        import_array();                                                                        \
        return new_module(&definition, types);                                                 \
    }
