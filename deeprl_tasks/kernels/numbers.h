/* For kernels that redo an env's scalar arithmetic: its numbers as doubles, and numpy's rules for their precision.
   What reads an attribute gives false or NULL, without an error, for all but the usual. If it is an error for the
   env too, the env will say so. */
#include "kernel.h"

#include <math.h>
#include <numpy/random/bitgen.h>
#include <stdbool.h>

/* An env computes in the precision of the caller's action and of its own state, so a value carries its bits. */
typedef struct {
    double value;
    int bits;
} Number;

/* In numpy 2 (0x12), a Python number takes the precision of the other operand. In numpy 1 it is a float64. */
static inline Number python(double value) {
    static int bits = -1;
    if (bits < 0) bits = PyArray_GetNDArrayCFeatureVersion() >= 0x12 ? 0 : 64;
    return (Number){value, bits};
}

static inline double rounded(double value, int bits) {
    if (bits != 16) return bits == 32 ? (float)value : value;
    if (fabs(value) >= 65520) return copysign(INFINITY, value);
    char half[2];
    PyFloat_Pack2(value, half, PY_LITTLE_ENDIAN);
    return PyFloat_Unpack2(half, PY_LITTLE_ENDIAN);
}

/* Rounding a float64 sum or product once more gives exactly the narrower one: it has over twice as many digits. */
static inline Number plus(Number a, Number b) {
    int bits = Py_MAX(a.bits, b.bits);
    return (Number){rounded(rounded(a.value, bits) + rounded(b.value, bits), bits), bits};
}

static inline Number times(Number a, Number b) {
    int bits = Py_MAX(a.bits, b.bits);
    return (Number){rounded(rounded(a.value, bits) * rounded(b.value, bits), bits), bits};
}

/* As `np.clip`: NaN passes. */
static inline double clipped(double value, double low, double high) {
    value = value < low ? low : value;
    return value > high ? high : value;
}

/* Hides a value from the compiler, which would otherwise replace some calls by others that round differently. */
static inline double hidden(double value) {
    volatile double copy = value;
    return copy;
}

/* Python's `value ** 2`, which now and then differs from `value * value`. */
static inline double squared(double value) { return pow(value, hidden(2)); }

typedef struct {
    double sin, cos;
} Direction;

/* The compiler would make one `sincos` of the two calls, whose last bits differ in some C libraries. */
static inline Direction direction(double angle) { return (Direction){sin(hidden(angle)), cos(hidden(angle))}; }

static inline PyObject *attribute(PyObject *owner, PyObject *name) {
    PyObject *value = owner ? PyObject_GetAttr(owner, name) : NULL;
    if (!value) PyErr_Clear();
    return value;
}

static inline bool has_text(PyObject *owner, PyObject *name, const char *text) {
    PyObject *value = attribute(owner, name);
    bool has = value && PyUnicode_Check(value) && !PyUnicode_CompareWithASCIIString(value, text);
    Py_XDECREF(value);
    return has;
}

static inline bool has_window(PyObject *env) { return has_text(env, NAME(render_mode), "human"); }

/* The value of a Python int or of one of numpy's usual integers, and -1 for anything else. */
static inline long long as_index(PyObject *object) {
    int overflow;
    if (object && Py_IS_TYPE(object, &PyLongArrType_Type)) return PyArrayScalar_VAL(object, Long);
    if (object && Py_IS_TYPE(object, &PyLongLongArrType_Type)) return PyArrayScalar_VAL(object, LongLong);
    if (object && Py_IS_TYPE(object, &PyIntArrType_Type)) return PyArrayScalar_VAL(object, Int);
    return object && PyLong_CheckExact(object) ? PyLong_AsLongLongAndOverflow(object, &overflow) : -1;
}

/* Whether `action` is below `count`, and in the env's action space, as the env asserts. */
static inline bool is_choice(PyObject *env, long long action, int count) {
    PyObject *space = attribute(env, NAME(action_space));
    PyObject *start = attribute(space, NAME(start)), *size = attribute(space, NAME(n));
    bool is_in = as_index(start) == 0 && as_index(size) == count && 0 <= action && action < count;
    Py_XDECREF(space);
    Py_XDECREF(start);
    Py_XDECREF(size);
    return is_in;
}

/* Whether float64 arithmetic on `object` gives what the env's own does. Unlike a Python float, an np.float64
   widens a float32 that it meets, so it does not serve everywhere. */
static inline bool as_number(PyObject *object, double *number, bool may_be_numpy) {
    int overflow = 0;
    if (PyFloat_CheckExact(object) || (may_be_numpy && Py_IS_TYPE(object, &PyDoubleArrType_Type)))
        *number = PyFloat_AS_DOUBLE(object);
    else if (PyLong_CheckExact(object)) *number = PyLong_AsLongLongAndOverflow(object, &overflow);
    else return false;
    return !overflow && fabs(*number) < 0x1p53;
}

static inline bool read_number(PyObject *owner, PyObject *name, double *number, bool may_be_numpy) {
    PyObject *value = attribute(owner, name);
    bool is_usual = value && as_number(value, number, may_be_numpy);
    Py_XDECREF(value);
    return is_usual;
}

/* Copy a number from `owner` into the field of `self` that has the same name. */
#define READ(owner, name) read_number(owner, NAME(name), &self->name, true)
#define READ_PYTHON(owner, name) read_number(owner, NAME(name), &self->name, false)
/* For a divisor, and for a bound that is negated: in Python, the int 0 has no sign. */
#define READ_POSITIVE(owner, name) (READ_PYTHON(owner, name) && self->name > 0)

/* Copies an array of `length` floats, and returns their bits. Gives 0 for anything else, and for values so large
   that Python may raise OverflowError. */
static inline int as_floats(PyObject *array, double *values, int length) {
    if (!is_plain_array(array) || PyArray_NDIM(ARRAY(array)) != 1 || PyArray_DIM(ARRAY(array), 0) != length) return 0;
    int type = PyArray_TYPE(ARRAY(array));
    for (int place = 0; place < length; place++) {
        const void *item = PyArray_GETPTR1(ARRAY(array), place);
        if (type == NPY_DOUBLE) values[place] = *(const double *)item;
        else if (type == NPY_FLOAT) values[place] = *(const float *)item;
        else values[place] = type == NPY_HALF ? PyFloat_Unpack2(item, PY_LITTLE_ENDIAN) : NAN;
        if (!(fabs(values[place]) < 1e150)) return 0;
    }
    return type == NPY_DOUBLE ? 64 : type == NPY_FLOAT ? 32 : 16;
}

/* The pointer is good for as long as the env's generator lives. A subclass may draw in a way of its own.
   This goes past the property `np_random`, whose Python code could raise a KeyboardInterrupt. */
static inline bitgen_t *generator_of(PyObject *env) {
    PyObject *generator = attribute(env, NAME(_np_random));
    bool is_numpys = generator && !strcmp(Py_TYPE(generator)->tp_name, "numpy.random._generator.Generator");
    PyObject *bit_generator = is_numpys ? attribute(generator, NAME(bit_generator)) : NULL;
    PyObject *capsule = attribute(bit_generator, NAME(capsule));
    void *found = PyCapsule_IsValid(capsule, "BitGenerator") ? PyCapsule_GetPointer(capsule, "BitGenerator") : NULL;
    Py_XDECREF(capsule);
    Py_XDECREF(bit_generator);
    Py_XDECREF(generator);
    return found;
}

/* A numpy scalar, or a Python float if the number has no bits. */
static inline PyObject *new_scalar(Number number) {
    if (!number.bits) return PyFloat_FromDouble(number.value);
    if (number.bits == 16) return PyObject_CallFunction((PyObject *)&PyHalfArrType_Type, "d", number.value);
    PyObject *scalar = number.bits == 32 ? PyArrayScalar_New(Float) : PyArrayScalar_New(Double);
    if (scalar && number.bits == 32) PyArrayScalar_VAL(scalar, Float) = number.value;
    else if (scalar) PyArrayScalar_VAL(scalar, Double) = number.value;
    return scalar;
}

static inline PyObject *new_floats(const double *values, int length, int bits) {
    PyObject *array = PyArray_SimpleNew(1, (npy_intp[]){length}, bits == 32 ? NPY_FLOAT : NPY_DOUBLE);
    for (int place = 0; array && place < length; place++) {
        if (bits == 32) ((float *)PyArray_DATA(ARRAY(array)))[place] = values[place];
        else ((double *)PyArray_DATA(ARRAY(array)))[place] = values[place];
    }
    return array;
}

/* The next two take over the references that they are given, and do nothing else once an error is set. */

static inline bool give(PyObject *owner, PyObject *name, PyObject *value) {
    bool is_set = !PyErr_Occurred() && PyObject_SetAttr(owner, name, value) == 0;
    Py_XDECREF(value);
    return is_set;
}

/* The five values of a step that has no info. */
static inline PyObject *new_result(PyObject *observation, PyObject *reward, bool terminated) {
    PyObject *info = PyErr_Occurred() ? NULL : PyDict_New(), *flag = terminated ? Py_True : Py_False;
    PyObject *result = info ? PyTuple_Pack(5, observation, reward, flag, Py_False, info) : NULL;
    Py_XDECREF(observation);
    Py_XDECREF(reward);
    Py_XDECREF(info);
    return result;
}
