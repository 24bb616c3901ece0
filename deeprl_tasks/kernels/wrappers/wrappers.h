/* What the wrappers' C files share. */
#include "../kernel.h"

#define REWARD(result) PyTuple_GET_ITEM(result, 1)
#define TERMINATED(result) PyTuple_GET_ITEM(result, 2)
#define TRUNCATED(result) PyTuple_GET_ITEM(result, 3)

/* Borrows the `__dict__` of an object, or is NULL without an error. Most of a wrapper's step is reading and
   writing attributes, which takes half as long there. */
static inline PyObject *attributes_of(PyObject *owner) {
    PyObject *attributes = owner ? PyObject_GenericGetDict(owner, NULL) : NULL;
    if (!attributes) PyErr_Clear();
    Py_XDECREF(attributes);
    return attributes;
}

/* Borrows an attribute, or is NULL without an error. */
static inline PyObject *lookup(PyObject *attributes, PyObject *name) {
    return attributes ? PyDict_GetItemWithError(attributes, name) : NULL;
}

/* Whether the method of this name is still `function`, in the owner's class and in the owner itself. */
static inline int has_method(PyObject *owner, PyObject *name, PyObject *function) {
    return owner && _PyType_Lookup(Py_TYPE(owner), name) == function && !lookup(attributes_of(owner), name);
}

/* Sets an attribute and releases `value`, which is NULL after an error. Returns whether that worked. */
static inline int store(PyObject *attributes, PyObject *name, PyObject *value) {
    int stored = value && PyDict_SetItem(attributes, name, value) == 0;
    Py_XDECREF(value);
    return stored;
}

PyObject *normalized_observation(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *normalized_reward(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *flattened(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *flattened_dict(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *clipped_action(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
