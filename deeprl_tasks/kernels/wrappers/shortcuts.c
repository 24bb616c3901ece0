/* What four of Gymnasium's wrappers compute, in numpy's order and precision. Each function returns NotImplemented,
   with nothing changed, for unusual types and for results that are not finite: numpy must warn of those. */
#include "wrappers.h"

#include <math.h>

/* NPY_FLOAT or NPY_DOUBLE for a plain array of that type and of the model's shape. Else 0, also for no axes. */
static int float_type(PyObject *array, PyObject *model) {
    if (!array || !is_plain_array(array) || !PyArray_NDIM(ARRAY(array))) return 0;
    int type = PyArray_TYPE(ARRAY(array));
    return (type == NPY_FLOAT || type == NPY_DOUBLE) && PyArray_SAMESHAPE(ARRAY(array), ARRAY(model)) ? type : 0;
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

static PyObject *new_like(PyObject *model, int type) {
    return PyArray_SimpleNew(PyArray_NDIM(ARRAY(model)), PyArray_DIMS(ARRAY(model)), type);
}

/* FlattenObservation and ClipAction. Their functions are bound to the class Box, to gymnasium.Wrapper's property
   for the space, and to the layer's `func` and the env whose space that reads. */

/* Borrows the attributes of that space, if it is a Box and the layer still has that `func`. Else NULL. */
static PyObject *box_attributes(PyObject *const *args, PyObject *name, PyObject *private_name) {
    if (lookup(attributes_of(args[4]), NAME(func)) != args[2]) return NULL;
    PyObject *env = args[3], *space = Py_None;
    while (env && space == Py_None) {
        PyObject *attributes = attributes_of(env), *of_class = _PyType_Lookup(Py_TYPE(env), name);
        int is_wrapper = of_class == args[1];
        if (!is_wrapper && of_class && Py_TYPE(of_class)->tp_descr_get) return NULL;
        space = lookup(attributes, is_wrapper ? private_name : name);
        if (!space) space = of_class;
        env = is_wrapper ? lookup(attributes, NAME(env)) : NULL;
    }
    return space && Py_IS_TYPE(space, (PyTypeObject *)args[0]) ? attributes_of(space) : NULL;
}

PyObject *flattened(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 6)) return NULL;
    PyObject *box = box_attributes(args, NAME(observation_space), NAME(_observation_space)), *given = args[5];
    PyObject *dtype = lookup(box, NAME(dtype));
    if (!dtype || !PyArray_DescrCheck(dtype) || !is_plain_array(given) ||
        !PyArray_EquivTypes((PyArray_Descr *)dtype, PyArray_DESCR(ARRAY(given))))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *flat = PyArray_SimpleNew(1, (npy_intp[]){PyArray_SIZE(ARRAY(given))}, PyArray_TYPE(ARRAY(given)));
    if (flat) memcpy(PyArray_DATA(ARRAY(flat)), PyArray_DATA(ARRAY(given)), PyArray_NBYTES(ARRAY(given)));
    return flat;
}

/* For a Dict of Boxes that all have one dtype. It is bound to the class Box, and then as above with the class Dict. */
PyObject *flattened_dict(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 7)) return NULL;
    PyObject *attributes = box_attributes(args + 1, NAME(observation_space), NAME(_observation_space));
    PyObject *spaces = lookup(attributes, NAME(spaces)), *given = args[6], *key, *space, *part = NULL;
    if (!spaces || !PyDict_CheckExact(spaces) || !PyDict_CheckExact(given)) Py_RETURN_NOTIMPLEMENTED;
    npy_intp size = 0;
    for (Py_ssize_t place = 0; PyDict_Next(spaces, &place, &key, &space); size += PyArray_SIZE(ARRAY(part))) {
        PyObject *dtype = Py_IS_TYPE(space, (PyTypeObject *)args[0]) ? lookup(attributes_of(space), NAME(dtype)) : NULL;
        if (part && (PyObject *)PyArray_DESCR(ARRAY(part)) != dtype) Py_RETURN_NOTIMPLEMENTED;
        part = lookup(given, key);
        if (!part || !is_plain_array(part) || (PyObject *)PyArray_DESCR(ARRAY(part)) != dtype) Py_RETURN_NOTIMPLEMENTED;
    }
    if (!part) Py_RETURN_NOTIMPLEMENTED;
    PyObject *flat = PyArray_SimpleNew(1, &size, PyArray_TYPE(ARRAY(part)));
    for (Py_ssize_t place = 0, start = 0; flat && PyDict_Next(spaces, &place, &key, NULL);) {
        part = lookup(given, key);
        memcpy(PyArray_BYTES(ARRAY(flat)) + start, PyArray_DATA(ARRAY(part)), PyArray_NBYTES(ARRAY(part)));
        start += PyArray_NBYTES(ARRAY(part));
    }
    return flat;
}

PyObject *clipped_action(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 6)) return NULL;
    PyObject *box = box_attributes(args, NAME(action_space), NAME(_action_space)), *action = args[5];
    PyObject *lows = lookup(box, NAME(low)), *highs = lookup(box, NAME(high));
    int given = float_type(action, action), bounds = given ? float_type(lows, action) : 0;
    if (!bounds || float_type(highs, action) != bounds) Py_RETURN_NOTIMPLEMENTED;
    int type = given == bounds ? given : NPY_DOUBLE;
    PyObject *result = new_like(action, type);
    for (npy_intp place = 0, size = PyArray_SIZE(ARRAY(action)); result && place < size; place++) {
        double value = item(action, place, given == NPY_FLOAT);
        double low = item(lows, place, bounds == NPY_FLOAT), high = item(highs, place, bounds == NPY_FLOAT);
        /* Which of two zeros numpy returns depends on its version. */
        if (isnan(value) || !(low < high) || (value == 0 && (low == 0 || high == 0))) {
            Py_DECREF(result);
            Py_RETURN_NOTIMPLEMENTED;
        }
        set_item(result, place, value < low ? low : value > high ? high : value, type == NPY_FLOAT);
    }
    return result;
}

/* NormalizeObservation and NormalizeReward. Their functions are bound to RunningMeanStd's `update` and
   `update_from_moments`. */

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
static double number_at(PyObject *attributes, PyObject *name, int is_single) {
    PyObject *value = lookup(attributes, name);
    return value && (is_single ? PyFloat_CheckExact(value) : is_double(value)) ? PyFloat_AS_DOUBLE(value) : NAN;
}

/* 1 if the layer updates its statistics, 0 if they are frozen, and -1 if we cannot update them. */
static int is_updating(PyObject *const *methods, PyObject *layer, PyObject *name) {
    PyObject *flag = lookup(layer, NAME(_update_running_mean)), *statistics = lookup(layer, name);
    if (flag != Py_True) return flag == Py_False ? 0 : -1;
    int is_own = has_method(statistics, NAME(update), methods[0]) &&
                 has_method(statistics, NAME(update_from_moments), methods[1]);
    return is_own ? 1 : -1;
}

/* Releases `mean` and `var`, which are NULL after an error. Returns whether all went well. */
static int store_moments(PyObject *statistics, PyObject *mean, PyObject *var, double count) {
    int stored = store(statistics, NAME(mean), mean);
    if (!stored) Py_CLEAR(var);
    return store(statistics, NAME(var), var) && store(statistics, NAME(count), PyFloat_FromDouble(count));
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
    PyObject *layer = attributes_of(args[2]), *observation = args[3];
    PyObject *statistics = attributes_of(lookup(layer, NAME(obs_rms)));
    PyObject *mean = lookup(statistics, NAME(mean)), *var = lookup(statistics, NAME(var));
    int updates = is_updating(args, layer, NAME(obs_rms)), type = float_type(observation, observation);
    if (updates < 0 || !type || float_type(mean, observation) != type || float_type(var, observation) != type)
        Py_RETURN_NOTIMPLEMENTED;
    int is_single = type == NPY_FLOAT;
    double count = number_at(statistics, NAME(count), 1), epsilon = number_at(layer, NAME(epsilon), is_single);

    PyObject *result = new_like(observation, NPY_FLOAT);
    PyObject *new_mean = result && updates ? new_like(observation, type) : NULL;
    PyObject *new_var = new_mean ? new_like(observation, type) : NULL;
    int is_usual = result && (new_var || !updates);
    for (npy_intp place = 0, size = PyArray_SIZE(ARRAY(observation)); is_usual && place < size; place++) {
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
    if (is_usual) {
        if (updates && !store_moments(statistics, new_mean, new_var, count + 1)) Py_CLEAR(result);
        return result;
    }
    Py_XDECREF(result);
    Py_XDECREF(new_mean);
    Py_XDECREF(new_var);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
}

/* normalized_reward(update, update_from_moments, layer, reward, terminated) */
PyObject *normalized_reward(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 5)) return NULL;
    PyObject *layer = attributes_of(args[2]), *terminated = args[4];
    int updates = is_updating(args, layer, NAME(return_rms));
    int goes_on = is_false(terminated), ended = terminated == Py_True || terminated == PyArrayScalar_True;
    if (updates < 0 || !(goes_on || ended) || !divides_as_double(args[3])) Py_RETURN_NOTIMPLEMENTED;
    PyObject *before = lookup(layer, NAME(discounted_reward));
    if (float_type(before, before) != NPY_DOUBLE || PyArray_NDIM(ARRAY(before)) > 1 || PyArray_SIZE(ARRAY(before)) != 1)
        Py_RETURN_NOTIMPLEMENTED;

    double reward = PyFloat_AsDouble(args[3]);
    double discounted = item(before, 0, 0) * number_at(layer, NAME(gamma), 0) * goes_on + reward;
    PyObject *statistics = attributes_of(lookup(layer, NAME(return_rms)));
    Moments moments = {number_at(statistics, NAME(mean), 0), number_at(statistics, NAME(var), 0)};
    double count = number_at(statistics, NAME(count), 1);
    if (updates) moments = updated(moments, discounted, count, 0);
    double scale = deviation(moments.var, number_at(layer, NAME(epsilon), 0), 0);
    if (!isfinite(discounted) || !isfinite(scale) || !isfinite(reward / scale)) Py_RETURN_NOTIMPLEMENTED;

    PyObject *after = new_like(before, NPY_DOUBLE);
    if (after) set_item(after, 0, discounted, 0);
    if (!store(layer, NAME(discounted_reward), after)) return NULL;
    if (updates && !store_moments(statistics, new_float64(moments.mean), new_float64(moments.var), count + 1))
        return NULL;
    return new_float64(reward / scale);
}
