/* Gymnasium's batch of infos: `batched` in adapters/gymnasium/infos.py, for the columns that are usual. */
#include "step.h"

/* The dtype of an array of numbers like `value`, or NPY_OBJECT. Gymnasium counts np.bool_ as an object. */
static int dtype_for(PyObject *value) {
    if (is_double(value)) return NPY_FLOAT64;
    if (Py_IS_TYPE(value, &PyFloatArrType_Type)) return NPY_FLOAT32;
    if (PyLong_CheckExact(value)) return NPY_INT64;
    if (PyBool_Check(value)) return NPY_BOOL;
    return PyArray_Check(value) || PyArray_IsScalar(value, Number) ? NPY_NOTYPE : NPY_OBJECT;
}

/* The array of `values`, which has None for each row that `mask` leaves out. NULL with no error if it is unusual. */
static PyObject *usual_array(PyObject *values, const npy_bool *mask, int dtype) {
    npy_intp count = PyList_GET_SIZE(values);
    PyObject *array = dtype == NPY_OBJECT ? PyArray_SimpleNew(1, &count, dtype) : PyArray_ZEROS(1, &count, dtype, 0);
    for (npy_intp row = 0; array && row < count; row++) {
        PyObject *value = PyList_GET_ITEM(values, row);
        void *cell = PyArray_GETPTR1(ARRAY(array), row);
        int overflow = 0;
        if (dtype == NPY_OBJECT) Py_XSETREF(*(PyObject **)cell, Py_NewRef(value));
        else if (!mask[row]) continue;
        else if (dtype == NPY_FLOAT64) *(double *)cell = PyFloat_AS_DOUBLE(value);
        else if (dtype == NPY_FLOAT32) *(float *)cell = PyArrayScalar_VAL(value, Float);
        else if (dtype == NPY_BOOL) *(npy_bool *)cell = value == Py_True;
        else *(int64_t *)cell = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (overflow) Py_CLEAR(array);
    }
    return array;
}

static PyObject *batch(PyObject *column_of, PyObject *infos);

/* Adds the array for `key`, and its mask, to `result`. Rows before `first` lack the key. */
static int add_key(PyObject *column_of, PyObject *infos, npy_intp first, PyObject *key, PyObject *result) {
    npy_intp count = PyList_GET_SIZE(infos);
    PyObject *values = PyList_New(count), *mask = PyArray_ZEROS(1, &count, NPY_BOOL, 0);
    PyObject *column = NULL, *mask_key = NULL;
    if (values && mask) {
        npy_bool *has = PyArray_DATA(ARRAY(mask));
        int dtype = NPY_NOTYPE, all_dicts = 1;
        for (npy_intp row = 0; row < count; row++) {
            PyObject *info = PyList_GET_ITEM(infos, row);
            PyObject *value = row < first || info == Py_None ? NULL : PyDict_GetItem(info, key);
            PyList_SET_ITEM(values, row, Py_NewRef(value ? value : Py_None));
            if (!(has[row] = value != NULL)) continue;
            all_dicts &= PyDict_Check(value);
            dtype = row == first || dtype == dtype_for(value) ? dtype_for(value) : NPY_NOTYPE;
        }
        if (PyUnicode_Check(key) && !PyUnicode_CompareWithASCIIString(key, "final_obs"))
            dtype = NPY_OBJECT, all_dicts = 0;
        if (all_dicts) column = batch(column_of, values);
        else if (dtype != NPY_NOTYPE) column = usual_array(values, has, dtype);
        if (!column && !PyErr_Occurred()) column = PyObject_CallFunctionObjArgs(column_of, key, values, mask, NULL);
    }
    if (column && (mask_key = PyObject_Format(key, NULL))) Py_SETREF(mask_key, PyUnicode_Concat(NAME(_), mask_key));
    int added = mask_key && !PyDict_SetItem(result, key, column) && !PyDict_SetItem(result, mask_key, mask);
    Py_XDECREF(values);
    Py_XDECREF(mask);
    Py_XDECREF(column);
    Py_XDECREF(mask_key);
    return added;
}

static PyObject *batch(PyObject *column_of, PyObject *infos) {
    if (Py_EnterRecursiveCall(" in an info")) return NULL;
    PyObject *result = PyDict_New(), *seen = PySet_New(NULL), *key;
    int well = result && seen;
    for (npy_intp row = 0; well && row < PyList_GET_SIZE(infos); row++) {
        PyObject *info = PyList_GET_ITEM(infos, row);
        for (Py_ssize_t place = 0; well && info != Py_None && PyDict_Next(info, &place, &key, NULL);)
            if (!PySet_Contains(seen, key)) well = !PySet_Add(seen, key) && add_key(column_of, infos, row, key, result);
    }
    Py_XDECREF(seen);
    Py_LeaveRecursiveCall();
    if (!well) Py_CLEAR(result);
    return result;
}

/* batch_infos(column_of, infos) gives NotImplemented unless `infos` is a list of dicts and Nones. */
PyObject *batch_infos(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 2)) return NULL;
    int usual = PyList_CheckExact(args[1]);
    for (Py_ssize_t row = 0; usual && row < PyList_GET_SIZE(args[1]); row++)
        usual = PyList_GET_ITEM(args[1], row) == Py_None || PyDict_Check(PyList_GET_ITEM(args[1], row));
    return usual ? batch(args[0], args[1]) : Py_NewRef(Py_NotImplemented);
}
