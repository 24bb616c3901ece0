/* The module, and the caller's copies of actions and results. `__init__.py` has their twins in Python. */
#define IMPORTS_NUMPY
#include "step.h"

static PyObject *copy_of(PyArrayObject *array) {
    if (!is_plain_array((PyObject *)array)) return PyArray_NewCopy(array, NPY_CORDER);
    PyObject *copy = PyArray_SimpleNew(PyArray_NDIM(array), PyArray_DIMS(array), PyArray_TYPE(array));
    if (copy) memcpy(PyArray_DATA(ARRAY(copy)), PyArray_DATA(array), PyArray_NBYTES(array));
    return copy;
}

static int has_shape(PyArrayObject *array, Py_ssize_t count, PyObject *row_shape) {
    if (PyArray_NDIM(array) != 1 + PyTuple_GET_SIZE(row_shape) || PyArray_DIM(array, 0) != count) return 0;
    for (int axis = 1; axis < PyArray_NDIM(array); axis++)
        if (PyArray_DIM(array, axis) != PyLong_AsSsize_t(PyTuple_GET_ITEM(row_shape, axis - 1))) return 0;
    return 1;
}

/* copy_actions(checker, shape, start, choices, actions, count)
   Copies floats of the right shape, or with `choices`, int64s in range. All else goes to `checker`. */
static PyObject *copy_actions(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 6)) return NULL;
    uint64_t start = PyLong_AsLongLong(args[2]), choices = PyLong_AsLongLong(args[3]);
    Py_ssize_t count = PyLong_AsSsize_t(args[5]);
    if (PyErr_Occurred()) return NULL;
    PyArrayObject *actions = ARRAY(args[4]);
    int fits = is_plain_array(args[4]) && PyTuple_Check(args[1]) && has_shape(actions, count, args[1]);
    if (fits) {
        int type = PyArray_TYPE(actions);
        fits = choices ? type == NPY_INT64 : type == NPY_FLOAT32 || type == NPY_FLOAT64;
    }
    if (fits && choices) {
        /* As unsigned, a number below the range is above it too. */
        const uint64_t *numbers = PyArray_DATA(actions);
        for (npy_intp place = 0, size = PyArray_SIZE(actions); place < size; place++)
            fits &= numbers[place] - start < choices;
    }
    return fits ? copy_of(actions) : PyObject_Vectorcall(args[0], args + 4, 2, NULL);
}

PyArrayObject *checked_rows(PyObject *rows, npy_intp count) {
    PyArrayObject *indices = ARRAY(PyArray_FROMANY(rows, NPY_INTP, 1, 1, NPY_ARRAY_CARRAY_RO));
    for (npy_intp place = 0; indices && place < PyArray_SIZE(indices); place++) {
        npy_intp row = ((npy_intp *)PyArray_DATA(indices))[place];
        if (row < 0 || row >= count) {
            PyErr_Format(PyExc_IndexError, "Expected a row below %zd, but found %zd.", count, row);
            Py_CLEAR(indices);
        }
    }
    return indices;
}

static PyObject *take_rows(PyArrayObject *array, PyObject *rows) {
    PyArrayObject *indices = checked_rows(rows, PyArray_NDIM(array) ? PyArray_DIM(array, 0) : 0);
    if (!indices) return NULL;
    PyObject *taken;
    if (is_plain_array((PyObject *)array) && PyArray_NDIM(array)) {
        npy_intp shape[NPY_MAXDIMS], bytes = row_bytes(array), *row = PyArray_DATA(indices);
        memcpy(shape, PyArray_DIMS(array), PyArray_NDIM(array) * sizeof *shape);
        shape[0] = PyArray_SIZE(indices);
        taken = PyArray_SimpleNew(PyArray_NDIM(array), shape, PyArray_TYPE(array));
        for (npy_intp place = 0; taken && place < shape[0]; place++)
            memcpy(PyArray_BYTES(ARRAY(taken)) + place * bytes, PyArray_BYTES(array) + row[place] * bytes, bytes);
    } else {
        taken = PyArray_TakeFrom(array, (PyObject *)indices, 0, NULL, NPY_RAISE);
    }
    Py_DECREF(indices);
    return taken;
}

/* copy_rows(arrays, rows) */
static PyObject *copy_rows(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    PyObject *copies = has_arguments(nargs, 2) ? PySequence_List(args[0]) : NULL;
    for (Py_ssize_t place = 0; copies && place < PyList_GET_SIZE(copies); place++) {
        PyObject *array = PyList_GET_ITEM(copies, place), *copy = NULL;
        if (!PyArray_Check(array)) PyErr_SetString(PyExc_TypeError, "Expected arrays.");
        else copy = args[1] == Py_None ? copy_of(ARRAY(array)) : take_rows(ARRAY(array), args[1]);
        if (!copy || PyList_SetItem(copies, place, copy) < 0) Py_CLEAR(copies);
    }
    return copies;
}

/* The rows whose end has one of these flags, or None. `chosen` has the `count` rows to look at, or is NULL. */
static PyObject *rows_with(int flags, const uint8_t *ends, const npy_intp *chosen, npy_intp count) {
    npy_intp matches = 0;
    for (npy_intp place = 0; place < count; place++) matches += (ends[chosen ? chosen[place] : place] & flags) != 0;
    PyObject *rows = matches ? PyArray_SimpleNew(1, &matches, NPY_INTP) : Py_NewRef(Py_None);
    for (npy_intp place = 0, found = 0; rows && found < matches && place < count; place++) {
        npy_intp row = chosen ? chosen[place] : place;
        if (ends[row] & flags) ((npy_intp *)PyArray_DATA(ARRAY(rows)))[found++] = row;
    }
    return rows;
}

/* read_ends(ends, rows) */
static PyObject *read_ends(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 2)) return NULL;
    if (!is_plain_array(args[0]) || PyArray_TYPE(ARRAY(args[0])) != NPY_UINT8)
        return PyErr_Format(PyExc_TypeError, "Expected an array of uint8.");
    const uint8_t *ends = PyArray_DATA(ARRAY(args[0]));
    npy_intp count = PyArray_SIZE(ARRAY(args[0])), *row = NULL;
    PyArrayObject *indices = NULL;
    if (args[1] != Py_None) {
        if (!(indices = checked_rows(args[1], count))) return NULL;
        count = PyArray_SIZE(indices), row = PyArray_DATA(indices);
    }
    PyObject *dones = PyArray_SimpleNew(1, &count, NPY_BOOL), *ended = NULL, *began = NULL;
    if (dones) {
        npy_bool *done = PyArray_DATA(ARRAY(dones));
        uint8_t seen = 0;
        for (npy_intp place = 0; place < count; place++) {
            uint8_t end = ends[row ? row[place] : place];
            seen |= end;
            done[place] = (end & (TERMINATED | TRUNCATED)) != 0;
        }
        ended = rows_with(TERMINATED | TRUNCATED, ends, row, seen ? count : 0);
        began = ended ? rows_with(BEGAN, ends, row, seen & BEGAN ? count : 0) : NULL;
    }
    PyObject *result = began ? PyTuple_Pack(3, dones, ended, began) : NULL;
    Py_XDECREF(indices), Py_XDECREF(dones), Py_XDECREF(ended), Py_XDECREF(began);
    return result;
}

EXTENSION(TYPES(&SlotType, &LoopType), FUNCTION(copy_actions), FUNCTION(copy_rows), FUNCTION(read_ends),
          FUNCTION(post_all), FUNCTION(wait_for_slots), FUNCTION(take_packed), FUNCTION(pack), FUNCTION(unpack),
          FUNCTION(batch_infos))
