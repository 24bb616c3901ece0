/* The `step` and `reset` of one env, which read all that they need from it and write the result back. */
#define IMPORTS_NUMPY
#include "physics.h"

int python_bits;

/* NULL, with an error, if there is none for the env's class. */
const Physics *physics_of(PyObject *env) {
    static const Physics *const all[] = {&CARTPOLE, &PENDULUM, &ACROBOT, &MOUNTAIN_CAR, &CONTINUOUS_CAR};
    python_bits = PyArray_GetNDArrayCFeatureVersion() >= 0x12 ? 0 : 64;  /* 0x12 is numpy 2.0 */
    for (size_t place = 0; place < Py_ARRAY_LENGTH(all); place++)
        if (!strcmp(Py_TYPE(env)->tp_name, all[place]->env_class)) return all[place];
    PyErr_Format(PyExc_TypeError, "Expected one of the classic control envs, but found %R.", env);
    return NULL;
}

bool has_window(PyObject *env) { return has_text(env, NAME(render_mode), "human"); }

static long index_at(PyObject *owner, PyObject *name) {
    PyObject *value = attribute(owner, name);
    long index = as_index(value);
    Py_XDECREF(value);
    return index;
}

static bool read_action(const Physics *physics, PyObject *env, PyObject *given, Number *action) {
    if (physics->actions) {
        PyObject *space = attribute(env, NAME(action_space));  /* the env asserts that it has the action */
        long index = as_index(given), end = index_at(space, NAME(start)) == 0 ? index_at(space, NAME(n)) : 0;
        Py_XDECREF(space);
        action->value = index;
        return 0 <= index && index < end && index < physics->actions;
    }
    if (!is_vector(given, 1)) return false;
    const void *data = PyArray_DATA(ARRAY(given));
    int type = PyArray_TYPE(ARRAY(given));
    if (type == NPY_FLOAT) *action = (Number){*(const float *)data, 32};
    else if (type == NPY_DOUBLE) *action = (Number){*(const double *)data, 64};
    else if (type == NPY_HALF) *action = (Number){PyFloat_Unpack2(data, PY_LITTLE_ENDIAN), 16};
    else return false;
    return fabs(action->value) < 1e150;  /* a square that overflows is an error in Python */
}

static PyObject *new_observation(const Physics *physics, const Body *body) {
    PyObject *observation = PyArray_SimpleNew(1, (npy_intp[]){physics->width}, NPY_FLOAT);
    if (observation) physics->observe(body, PyArray_DATA(ARRAY(observation)));
    if (PyErr_Occurred()) Py_CLEAR(observation);
    return observation;
}

/* step(env, action) */
static PyObject *step(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    const Physics *physics = has_arguments(nargs, 2) ? physics_of(args[0]) : NULL;
    if (!physics) return NULL;
    PyObject *env = args[0];
    Body *body = &(AnyBody){0}.body;
    Number action = {0};
    if (!read_action(physics, env, args[1], &action) || has_window(env) || !physics->read(body, env) || body->fallen)
        Py_RETURN_NOTIMPLEMENTED;
    Outcome outcome = physics->advance(body, action);
    if (!physics->write(body, env)) return NULL;

    PyObject *observation = physics->gives_own_state ? PyObject_GetAttr(env, NAME(state))
                                                     : new_observation(physics, body);
    PyObject *reward = physics->gives_numpy_reward ? new_scalar((Number){outcome.reward, 64})
                                                   : PyFloat_FromDouble(outcome.reward);
    PyObject *info = PyDict_New(), *result = NULL;
    if (observation && reward && info)
        result = PyTuple_Pack(5, observation, reward, outcome.terminated ? Py_True : Py_False, Py_False, info);
    Py_XDECREF(observation);
    Py_XDECREF(reward);
    Py_XDECREF(info);
    return result;
}

/* reset(env, range), without a seed */
static PyObject *reset(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    const Physics *physics = has_arguments(nargs, 2) ? physics_of(args[0]) : NULL;
    if (!physics) return NULL;
    PyObject *env = args[0];
    Body *body = &(AnyBody){0}.body;
    double range[2];
    if (!as_numbers(args[1], range, 2) || has_window(env) || !read_generator(body, env)) Py_RETURN_NOTIMPLEMENTED;
    physics->restart(body, range);
    return physics->write(body, env) ? Py_BuildValue("N{}", new_observation(physics, body)) : NULL;
}

KERNEL_MODULE(FUNCTION(step), FUNCTION(reset), FUNCTION(new_batch), FUNCTION(read_row), FUNCTION(write_row),
              FUNCTION(step_rows))
