/* What the files of the extension share. */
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

/* Whether `object` is an array of numbers whose bytes can be copied as they are. */
static inline int is_plain_array(PyObject *object) {
    return PyArray_CheckExact(object) && PyArray_ISCARRAY_RO(ARRAY(object)) && PyArray_ISNUMBER(ARRAY(object));
}

/* The bytes in one row of a contiguous array. */
static inline npy_intp row_bytes(PyArrayObject *array) {
    npy_intp bytes = PyArray_ITEMSIZE(array);
    for (int axis = 1; axis < PyArray_NDIM(array); axis++) bytes *= PyArray_DIM(array, axis);
    return bytes;
}

/* Raises TypeError unless a function got `expected` arguments. */
static inline int has_arguments(Py_ssize_t found, Py_ssize_t expected) {
    if (found != expected) PyErr_Format(PyExc_TypeError, "Expected %zd arguments, but found %zd.", expected, found);
    return found == expected;
}

/* The flags of `End` in tasks/engine.py. */
enum { TERMINATED = 1, TRUNCATED = 2, BEGAN = 16 };

extern PyTypeObject SlotType, LoopType;
extern PyObject *underscore;

/* `rows` as a new reference to an array of indices, each of which is checked to be below `count`. */
PyArrayObject *checked_rows(PyObject *rows, npy_intp count);
/* Returns the size of the packed value. That is 0 if it needs a pickle or more room, and after a Ctrl-C. */
Py_ssize_t pack_into(char *target, Py_ssize_t room, PyObject *value, PyObject *dump_member);

typedef PyObject *Function(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
Function post_all, wait_for_slots, pack, unpack, take_packed, batch_infos;
