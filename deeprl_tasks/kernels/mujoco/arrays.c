/* The few operations on small arrays that every MuJoCo step needs. In numpy, each takes a microsecond or more. */
#define IMPORTS_NUMPY
#include "../kernel.h"

#include <math.h>

/* numpy adds up this many numbers in one pass, and splits longer arrays. */
#define BLOCK 128
/* The squares of smaller numbers cannot overflow float32, of which numpy would warn. */
#define LARGE 1e15

static int holds(PyObject *array, int type) { return is_plain_array(array) && PyArray_TYPE(ARRAY(array)) == type; }

static double *doubles(PyObject *array) { return PyArray_DATA(ARRAY(array)); }

/* An element of an array of float32 or float64. */
static double element(PyObject *array, npy_intp place) {
    return PyArray_TYPE(ARRAY(array)) == NPY_FLOAT ? ((float *)doubles(array))[place] : doubles(array)[place];
}

/* take_action(action, ctrl): copies a usual action into `ctrl`. Returns False for any other, and copies nothing. */
static PyObject *take_action(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 2)) return NULL;
    PyObject *action = args[0], *ctrl = args[1];
    if (!(holds(action, NPY_FLOAT) || holds(action, NPY_DOUBLE)) || !holds(ctrl, NPY_DOUBLE)) Py_RETURN_FALSE;
    npy_intp size = PyArray_SIZE(ARRAY(ctrl));
    if (PyArray_NDIM(ARRAY(action)) != 1 || PyArray_DIM(ARRAY(action), 0) != size) Py_RETURN_FALSE;
    for (npy_intp place = 0; place < size; place++)
        if (!(fabs(element(action, place)) < LARGE)) Py_RETURN_FALSE;
    for (npy_intp place = 0; place < size; place++) doubles(ctrl)[place] = element(action, place);
    Py_RETURN_TRUE;
}

/* untimed(clock, function, *arguments): calls the function while the pointer at the address `clock` is null. */
static PyObject *untimed(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs < 2 && !has_arguments(nargs, 2)) return NULL;
    void **clock = PyLong_AsVoidPtr(args[0]);
    if (PyErr_Occurred()) return NULL;
    void *usual = clock ? *clock : NULL;
    /* If it is null already, another thread is in here, and that one puts it back. */
    if (usual) *clock = NULL;
    PyObject *result = PyObject_Vectorcall(args[1], args + 2, nargs - 2, NULL);
    if (usual && !*clock) *clock = usual;
    return result;
}

/* A sum or product of two float32 numbers is the one in float64, rounded. */
#define ROUNDED(value) (is_single ? (double)(float)(value) : (value))
#define SQUARE(place) ROUNDED(element(array, place) * element(array, place))

/* In numpy's order: eight running sums, which are then added in pairs, and at last the elements that are left. */
static double add_squares(PyObject *array, int is_single) {
    npy_intp size = PyArray_SIZE(ARRAY(array)), place = 0;
    double sums[8] = {0};
    for (; place < size - size % 8; place++) sums[place % 8] = ROUNDED(sums[place % 8] + SQUARE(place));
    for (int gap = 1; gap < 8; gap *= 2)
        for (int each = 0; each < 8; each += 2 * gap) sums[each] = ROUNDED(sums[each] + sums[each + gap]);
    for (; place < size; place++) sums[0] = ROUNDED(sums[0] + SQUARE(place));
    return sums[0];
}

/* sum_of_squares(array): `np.sum(np.square(array))` */
static PyObject *sum_of_squares(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 1)) return NULL;
    PyObject *array = args[0], *sum;
    int is_single = holds(array, NPY_FLOAT);
    if (!(is_single || holds(array, NPY_DOUBLE)) || PyArray_SIZE(ARRAY(array)) > BLOCK) {
        sum = PyNumber_Multiply(array, array);
        if (sum) Py_SETREF(sum, PyObject_CallMethodNoArgs(sum, NAME(sum)));
    } else if (is_single) {
        sum = PyArrayScalar_New(Float);
        if (sum) PyArrayScalar_ASSIGN(sum, Float, add_squares(array, 1));
    } else {
        sum = PyArrayScalar_New(Double);
        if (sum) PyArrayScalar_ASSIGN(sum, Double, add_squares(array, 0));
    }
    return sum;
}

/* joined(*parts): `np.concatenate(parts, axis=None)` */
static PyObject *joined(PyObject *module, PyObject *const *parts, Py_ssize_t count) {
    npy_intp size = 0;
    for (Py_ssize_t part = 0; part < count; part++) {
        if (!holds(parts[part], NPY_DOUBLE))
            return PyErr_Format(PyExc_TypeError, "Expected a contiguous float64 array, but found %R.", parts[part]);
        size += PyArray_SIZE(ARRAY(parts[part]));
    }
    PyObject *whole = PyArray_SimpleNew(1, &size, NPY_DOUBLE);
    for (Py_ssize_t part = 0, start = 0; whole && part < count; part++) {
        memcpy(doubles(whole) + start, doubles(parts[part]), PyArray_NBYTES(ARRAY(parts[part])));
        start += PyArray_SIZE(ARRAY(parts[part]));
    }
    return whole;
}

/* Reads the arguments (array, low, high), if they are an array of float64 and two of Python's floats. */
static int has_usual_bounds(PyObject *const *args, double *low, double *high) {
    if (!holds(args[0], NPY_DOUBLE) || !PyFloat_CheckExact(args[1]) || !PyFloat_CheckExact(args[2])) return 0;
    *low = PyFloat_AS_DOUBLE(args[1]);
    *high = PyFloat_AS_DOUBLE(args[2]);
    return 1;
}

/* surely_within(array, low, high): True only if all elements lie between the bounds. Unusual ones give False. */
static PyObject *surely_within(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    double low, high;
    if (!has_arguments(nargs, 3)) return NULL;
    if (!has_usual_bounds(args, &low, &high)) Py_RETURN_FALSE;
    for (npy_intp place = PyArray_SIZE(ARRAY(args[0])); place--;)
        if (!(low < doubles(args[0])[place] && doubles(args[0])[place] < high)) Py_RETURN_FALSE;
    Py_RETURN_TRUE;
}

/* clipped(array, low, high): `array.clip(low, high)` */
static PyObject *clipped(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    double low, high;
    if (!has_arguments(nargs, 3)) return NULL;
    /* At a bound of zero, the sign of the result depends on numpy's version. */
    if (!has_usual_bounds(args, &low, &high) || !(low < 0 && 0 < high))
        return PyObject_VectorcallMethod(NAME(clip), args, 3, NULL);
    PyObject *result = PyArray_SimpleNew(PyArray_NDIM(ARRAY(args[0])), PyArray_DIMS(ARRAY(args[0])), NPY_DOUBLE);
    for (npy_intp place = PyArray_SIZE(ARRAY(args[0])); result && place--;) {
        double value = doubles(args[0])[place];
        doubles(result)[place] = value < low ? low : value > high ? high : value;
    }
    return result;
}

EXTENSION(NULL, FUNCTION(take_action), FUNCTION(untimed), FUNCTION(sum_of_squares), FUNCTION(joined),
          FUNCTION(surely_within), FUNCTION(clipped))
