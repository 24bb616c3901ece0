/* The `step` and `reset` of one env, which read all that they need from it and write the result back. */
#define IMPORTS_NUMPY
#include "physics.h"

/* NULL, with an error, if there is none for the env's class. */
const Physics *physics_of(PyObject *env) {
    static const Physics *const all[] = {&CARTPOLE, &PENDULUM, &ACROBOT, &MOUNTAIN_CAR, &CONTINUOUS_CAR};
    for (size_t place = 0; place < Py_ARRAY_LENGTH(all); place++)
        if (!strcmp(Py_TYPE(env)->tp_name, all[place]->env_class)) return all[place];
    PyErr_Format(PyExc_TypeError, "Expected one of the classic control envs, but found %R.", env);
    return NULL;
}

static bool numpy_fuses;

double uniform(bitgen_t *generator, double low, double high) {
    double share = generator->next_double(generator->state);
    return numpy_fuses ? fma(high - low, share, low) : low + (high - low) * share;
}

/* fuse_draws(whether) */
static PyObject *fuse_draws(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 1)) return NULL;
    numpy_fuses = args[0] == Py_True;
    Py_RETURN_NONE;
}

bool as_numbers(PyObject *sequence, double *numbers, int length) {
    bool is_usual = (PyTuple_CheckExact(sequence) || PyList_CheckExact(sequence)) && Py_SIZE(sequence) == length;
    for (int place = 0; is_usual && place < length; place++)
        is_usual = as_number(PySequence_Fast_GET_ITEM(sequence, place), &numbers[place], true);
    return is_usual;
}

bool read_state(Body *body, PyObject *env, int length) {
    PyObject *state = attribute(env, NAME(state));
    body->bits = state ? as_floats(state, body->state, length) : 0;
    bool is_usual = body->bits >= 32 || (state && as_numbers(state, body->state, length));
    Py_XDECREF(state);
    return is_usual;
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
    Number action = {as_index(args[1])};
    if (!physics->actions) action.bits = as_floats(args[1], &action.value, 1);
    bool is_usual = physics->actions ? is_choice(env, as_index(args[1]), physics->actions) : action.bits;
    if (!is_usual || has_window(env) || !physics->read(body, env) || body->fallen) Py_RETURN_NOTIMPLEMENTED;

    Outcome outcome = physics->advance(body, action);
    if (!physics->write(body, env)) return NULL;
    PyObject *state = physics->gives_own_state ? PyObject_GetAttr(env, NAME(state)) : new_observation(physics, body);
    return new_result(state, new_scalar((Number){outcome.reward, physics->reward_bits}), outcome.terminated);
}

/* reset(env, range), without a seed */
static PyObject *reset(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    const Physics *physics = has_arguments(nargs, 2) ? physics_of(args[0]) : NULL;
    if (!physics) return NULL;
    PyObject *env = args[0];
    Body *body = &(AnyBody){.body.generator = generator_of(env)}.body;
    double range[2];
    if (!body->generator || !as_numbers(args[1], range, 2) || has_window(env)) Py_RETURN_NOTIMPLEMENTED;
    physics->restart(body, range);
    return physics->write(body, env) ? Py_BuildValue("N{}", new_observation(physics, body)) : NULL;
}

EXTENSION(NULL, FUNCTION(step), FUNCTION(reset), FUNCTION(new_batch), FUNCTION(read_row),
          FUNCTION(write_row), FUNCTION(step_rows), FUNCTION(fuse_draws))
