/* The arithmetic of NormalizeObservation and NormalizeReward, in numpy's order and precision. Both functions
   are bound to RunningMeanStd's `update` and `update_from_moments`. They return NotImplemented, with nothing
   changed, for unusual types and for results that are not finite: numpy must warn of those. */
#include "wrappers.h"

#include <math.h>

typedef struct {
    double mean, var;
} Moments;

/* A double has over twice a float's digits, so rounding the result of + - * / or sqrt gives the float's own. */
static inline double rounded(double value, int is_single) { return is_single ? (float)value : value; }

/* The moments after a batch of one sample, whose own variance is zero. */
static inline Moments updated(Moments old, double sample, double count, int is_single) {
    double before = rounded(count, is_single), after = rounded(count + 1, is_single);
    double delta = rounded(sample - old.mean, is_single);
    double spread = rounded(rounded(delta * delta, is_single) * before, is_single);
    double squares = rounded(rounded(old.var * before, is_single) + rounded(spread / after, is_single), is_single);
    double mean = old.mean + rounded(delta / after, is_single);
    return (Moments){rounded(mean, is_single), rounded(squares / after, is_single)};
}

static inline double deviation(double var, double epsilon, int is_single) {
    return rounded(sqrt(rounded(var + rounded(epsilon, is_single), is_single)), is_single);
}

/* An attribute that is a Python float, or an np.float64 unless that would raise the precision. Else NaN. */
static double number_at(PyObject *owner, PyObject *name, int is_single) {
    PyObject *value = attribute(owner, name);
    int is_usual = value && (is_single ? PyFloat_CheckExact(value) : is_double(value));
    double number = is_usual ? PyFloat_AS_DOUBLE(value) : NAN;
    Py_XDECREF(value);
    return number;
}

/* 1 if the layer updates its statistics, 0 if they are frozen, and -1 if we cannot do that for it. */
static int is_updating(PyObject *const *args, PyObject *statistics) {
    if (!attribute_is(args[2], NAME(_update_running_mean), Py_True))
        return attribute_is(args[2], NAME(_update_running_mean), Py_False) ? 0 : -1;
    int is_own = has_method(statistics, NAME(update), args[0]) &&
                 has_method(statistics, NAME(update_from_moments), args[1]);
    return is_own ? 1 : -1;
}

static int is_like(PyObject *array, PyArrayObject *model) {
    return array && is_plain_array(array) && PyArray_TYPE(ARRAY(array)) == PyArray_TYPE(model) &&
           PyArray_SAMESHAPE(ARRAY(array), model);
}

static inline double item(PyObject *array, npy_intp place, int is_single) {
    void *data = PyArray_DATA(ARRAY(array));
    return is_single ? ((float *)data)[place] : ((double *)data)[place];
}

static inline void set_item(PyObject *array, npy_intp place, double value, int is_single) {
    void *data = PyArray_DATA(ARRAY(array));
    if (is_single) ((float *)data)[place] = (float)value;
    else ((double *)data)[place] = value;
}

static PyObject *new_like(PyArrayObject *model, int type) {
    return PyArray_SimpleNew(PyArray_NDIM(model), PyArray_DIMS(model), type);
}

static PyObject *new_float64(double value) {
    PyObject *scalar = PyArrayScalar_New(Double);
    if (scalar) PyArrayScalar_ASSIGN(scalar, Double, value);
    return scalar;
}

static int divides_as_double(PyObject *number) {
    if (!PyLong_CheckExact(number)) return is_double(number) || Py_IS_TYPE(number, &PyFloatArrType_Type);
    int overflows;
    PyLong_AsLongAndOverflow(number, &overflows);
    return !overflows;
}

/* normalized_observation(update, update_from_moments, layer, observation) */
PyObject *normalized_observation(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 4)) return NULL;
    PyObject *layer = args[2], *observation = args[3];
    if (!is_plain_array(observation) || !PyArray_NDIM(ARRAY(observation))) Py_RETURN_NOTIMPLEMENTED;
    PyArrayObject *model = ARRAY(observation);
    int type = PyArray_TYPE(model), is_single = type == NPY_FLOAT;
    if (!is_single && type != NPY_DOUBLE) Py_RETURN_NOTIMPLEMENTED;

    PyObject *statistics = attribute(layer, NAME(obs_rms));
    PyObject *mean = attribute(statistics, NAME(mean)), *var = attribute(statistics, NAME(var));
    double count = number_at(statistics, NAME(count), 1), epsilon = number_at(layer, NAME(epsilon), is_single);
    int updates = is_updating(args, statistics);
    int is_usual = updates >= 0 && is_like(mean, model) && is_like(var, model);
    PyObject *result = is_usual ? new_like(model, NPY_FLOAT) : NULL;
    PyObject *new_mean = result && updates ? new_like(model, type) : NULL;
    PyObject *new_var = new_mean ? new_like(model, type) : NULL;
    is_usual = result && (new_var || !updates);
    for (npy_intp place = 0, size = PyArray_SIZE(model); is_usual && place < size; place++) {
        double sample = item(observation, place, is_single);
        Moments moments = {item(mean, place, is_single), item(var, place, is_single)};
        if (updates) {
            moments = updated(moments, sample, count, is_single);
            set_item(new_mean, place, moments.mean, is_single);
            set_item(new_var, place, moments.var, is_single);
        }
        double scale = deviation(moments.var, epsilon, is_single);
        float normalized = (float)(rounded(sample - moments.mean, is_single) / scale);
        set_item(result, place, normalized, 1);
        is_usual = isfinite(normalized) && isfinite(scale);
    }
    if (!is_usual) Py_XSETREF(result, PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented));
    else if (updates && !(store(statistics, NAME(mean), Py_NewRef(new_mean)) &&
                          store(statistics, NAME(var), Py_NewRef(new_var)) &&
                          store(statistics, NAME(count), PyFloat_FromDouble(count + 1))))
        Py_CLEAR(result);
    Py_XDECREF(statistics);
    Py_XDECREF(mean);
    Py_XDECREF(var);
    Py_XDECREF(new_mean);
    Py_XDECREF(new_var);
    return result;
}

/* normalized_reward(update, update_from_moments, layer, reward, terminated) */
PyObject *normalized_reward(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 5)) return NULL;
    PyObject *layer = args[2], *given = args[3], *terminated = args[4];
    int goes_on = is_false(terminated), ended = terminated == Py_True || terminated == PyArrayScalar_True;
    if (!(goes_on || ended) || !divides_as_double(given)) Py_RETURN_NOTIMPLEMENTED;
    double reward = PyFloat_AsDouble(given), discounted = NAN;

    PyObject *before = attribute(layer, NAME(discounted_reward));
    if (before && is_plain_array(before) && PyArray_TYPE(ARRAY(before)) == NPY_DOUBLE &&
        PyArray_NDIM(ARRAY(before)) == 1 && PyArray_DIM(ARRAY(before), 0) == 1)
        discounted = item(before, 0, 0) * number_at(layer, NAME(gamma), 0) * goes_on + reward;
    PyObject *statistics = attribute(layer, NAME(return_rms)), *result = NULL;
    Moments moments = {number_at(statistics, NAME(mean), 0), number_at(statistics, NAME(var), 0)};
    double count = number_at(statistics, NAME(count), 1);
    int updates = is_updating(args, statistics);
    if (updates) moments = updated(moments, discounted, count, 0);
    double scale = deviation(moments.var, number_at(layer, NAME(epsilon), 0), 0);

    if (updates < 0 || !isfinite(discounted) || !isfinite(scale) || !isfinite(reward / scale)) {
        result = Py_NewRef(Py_NotImplemented);
    } else {
        PyObject *after = new_like(ARRAY(before), NPY_DOUBLE);
        if (after) set_item(after, 0, discounted, 0);
        int stored = store(layer, NAME(discounted_reward), after);
        if (stored && updates)
            stored = store(statistics, NAME(mean), new_float64(moments.mean)) &&
                     store(statistics, NAME(var), new_float64(moments.var)) &&
                     store(statistics, NAME(count), PyFloat_FromDouble(count + 1));
        if (stored) result = new_float64(reward / scale);
    }
    Py_XDECREF(before);
    Py_XDECREF(statistics);
    return result;
}
