/* Moves values between an env's attributes and a `Body`. */
#include "physics.h"

PyObject *attribute(PyObject *owner, PyObject *name) {
    PyObject *value = owner ? PyObject_GetAttr(owner, name) : NULL;
    if (!value) PyErr_Clear();  /* if it is an error for the env too, the env will say so */
    return value;
}

bool has_text(PyObject *env, PyObject *name, const char *text) {
    PyObject *value = attribute(env, name);
    bool has = value && PyUnicode_Check(value) && !PyUnicode_CompareWithASCIIString(value, text);
    Py_XDECREF(value);
    return has;
}

/* The value of a Python int or of numpy's usual integers, and -1 for anything else. */
long as_index(PyObject *object) {
    int overflow;
    if (!object) return -1;
    if (Py_IS_TYPE(object, &PyLongArrType_Type)) return PyArrayScalar_VAL(object, Long);
    if (Py_IS_TYPE(object, &PyIntArrType_Type)) return PyArrayScalar_VAL(object, Int);
    return PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, &overflow) : -1;
}

/* Whether float64 arithmetic on `object` gives what the env's own does. */
static bool as_number(PyObject *object, double *number, bool may_be_numpy) {
    int overflow = 0;
    if (PyFloat_CheckExact(object) || (may_be_numpy && Py_IS_TYPE(object, &PyDoubleArrType_Type)))
        *number = PyFloat_AS_DOUBLE(object);
    else if (PyLong_CheckExact(object)) *number = PyLong_AsLongLongAndOverflow(object, &overflow);
    else return false;
    return !overflow && fabs(*number) < 0x1p53;
}

bool read_number(PyObject *env, PyObject *name, double *number, bool may_be_numpy) {
    PyObject *value = attribute(env, name);
    bool is_usual = value && as_number(value, number, may_be_numpy);
    Py_XDECREF(value);
    return is_usual;
}

bool as_numbers(PyObject *sequence, double *numbers, int length) {
    bool is_usual = (PyTuple_CheckExact(sequence) || PyList_CheckExact(sequence)) && Py_SIZE(sequence) == length;
    for (int place = 0; is_usual && place < length; place++)
        is_usual = as_number(PySequence_Fast_GET_ITEM(sequence, place), &numbers[place], true);
    return is_usual;
}

static bool as_state(Body *body, PyObject *state, int length) {
    body->bits = SEQUENCE;
    if (!is_vector(state, length)) return as_numbers(state, body->state, length);
    int type = PyArray_TYPE(ARRAY(state));
    if (type != NPY_DOUBLE && type != NPY_FLOAT) return false;
    const void *values = PyArray_DATA(ARRAY(state));
    for (int place = 0; place < length; place++)
        body->state[place] = type == NPY_DOUBLE ? ((const double *)values)[place] : ((const float *)values)[place];
    body->bits = type == NPY_DOUBLE ? 64 : 32;
    return true;
}

bool read_state(Body *body, PyObject *env, int length) {
    PyObject *state = attribute(env, NAME(state));
    bool is_usual = state && as_state(body, state, length);
    Py_XDECREF(state);
    return is_usual;
}

/* The pointer is good for as long as the env's generator lives. A subclass may draw in a way of its own. */
bool read_generator(Body *body, PyObject *env) {
    PyObject *generator = attribute(env, NAME(np_random));
    bool is_numpys = generator && !strcmp(Py_TYPE(generator)->tp_name, "numpy.random._generator.Generator");
    PyObject *bit_generator = is_numpys ? attribute(generator, NAME(bit_generator)) : NULL;
    PyObject *capsule = attribute(bit_generator, NAME(capsule));
    body->generator = PyCapsule_IsValid(capsule, "BitGenerator") ? PyCapsule_GetPointer(capsule, "BitGenerator") : NULL;
    Py_XDECREF(capsule);
    Py_XDECREF(bit_generator);
    Py_XDECREF(generator);
    return body->generator;
}

PyObject *new_scalar(Number number) {
    if (number.bits == 16) return PyObject_CallFunction((PyObject *)&PyHalfArrType_Type, "d", number.value);
    PyObject *scalar = number.bits == 32 ? PyArrayScalar_New(Float) : PyArrayScalar_New(Double);
    if (scalar && number.bits == 32) PyArrayScalar_VAL(scalar, Float) = number.value;
    else if (scalar) PyArrayScalar_VAL(scalar, Double) = number.value;
    return scalar;
}

PyObject *new_state(const Body *body, int length) {
    PyObject *state = PyArray_SimpleNew(1, (npy_intp[]){length}, body->bits == 32 ? NPY_FLOAT : NPY_DOUBLE);
    for (int place = 0; state && place < length; place++) {
        if (body->bits == 32) ((float *)PyArray_DATA(ARRAY(state)))[place] = body->state[place];
        else ((double *)PyArray_DATA(ARRAY(state)))[place] = body->state[place];
    }
    return state;
}

/* Sets an attribute, and takes over the reference to `value`, which is NULL after an error. */
bool give(PyObject *env, PyObject *name, PyObject *value) {
    bool is_set = value && PyObject_SetAttr(env, name, value) == 0;
    Py_XDECREF(value);
    return is_set;
}
