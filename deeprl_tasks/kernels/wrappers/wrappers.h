/* What the wrappers' C files share. */
#include "../kernel.h"

#define REWARD(result) PyTuple_GET_ITEM(result, 1)
#define TERMINATED(result) PyTuple_GET_ITEM(result, 2)
#define TRUNCATED(result) PyTuple_GET_ITEM(result, 3)

static inline int is_false(PyObject *flag) { return flag == Py_False || flag == PyArrayScalar_False; }

static inline int is_double(PyObject *number) {
    return PyFloat_CheckExact(number) || Py_IS_TYPE(number, &PyDoubleArrType_Type);
}

/* An attribute, or NULL without an error. The wrapper's own code then runs, and raises it. */
static inline PyObject *attribute(PyObject *owner, PyObject *name) {
    PyObject *value = owner ? PyObject_GetAttr(owner, name) : NULL;
    if (!value) PyErr_Clear();
    return value;
}

static inline int attribute_is(PyObject *owner, PyObject *name, PyObject *expected) {
    PyObject *value = attribute(owner, name);
    Py_XDECREF(value);
    return value == expected;
}

/* Whether the method of this name is still `function`, in the owner's class and in the owner itself. */
static inline int has_method(PyObject *owner, PyObject *name, PyObject *function) {
    PyObject *method = attribute(owner, name);
    int has = method && PyMethod_Check(method) && PyMethod_GET_FUNCTION(method) == function &&
              PyMethod_GET_SELF(method) == owner;
    Py_XDECREF(method);
    return has;
}

/* Sets an attribute and releases `value`, which is NULL after an error. Returns whether that worked. */
static inline int store(PyObject *owner, PyObject *name, PyObject *value) {
    int stored = value && PyObject_SetAttr(owner, name, value) == 0;
    Py_XDECREF(value);
    return stored;
}

PyObject *normalized_observation(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *normalized_reward(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
