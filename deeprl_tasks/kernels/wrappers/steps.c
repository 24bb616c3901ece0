/* The steps and resets of wrappers. Each function takes the layer, then what its builder has bound to it, and
   last the action, or the seed and the options. What happens once in an episode is left to Python. */
#define IMPORTS_NUMPY
#include "wrappers.h"

static PyObject *passing_step(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
static PyObject *passing_reset(PyObject *module, PyObject *const *args, Py_ssize_t nargs);

/* A new reference to an attribute, or NULL with Python's own error. */
static PyObject *attribute(PyObject *owner, PyObject *attributes, PyObject *name) {
    PyObject *value = lookup(attributes, name);
    return value ? Py_NewRef(value) : PyObject_GetAttr(owner, name);
}

/* Whether the attributes named in a tuple are all True. */
static int is_ready(PyObject *attributes, PyObject *flags) {
    int ready = PyTuple_Check(flags);
    for (Py_ssize_t place = 0; ready && place < PyTuple_GET_SIZE(flags); place++)
        ready = lookup(attributes, PyTuple_GET_ITEM(flags, place)) == Py_True;
    return ready;
}

/* Whether an env's method would do nothing but call that of the env below. */
static int only_passes(PyObject *found, PyObject *env, PyObject *attributes) {
    static PyTypeObject *fast_method;
    if (!fast_method && !strcmp(Py_TYPE(found)->tp_name, FAST_METHOD)) fast_method = Py_TYPE(found);
    FastMethod *method = (FastMethod *)found;
    return Py_IS_TYPE(found, fast_method) && (method->code == passing_step || method->code == passing_reset) &&
           method->layer == env && has_checked_class(method) &&
           is_ready(attributes, PyTuple_GET_ITEM(method->bound, 1));
}

/* Calls this method of `layer.env`, skipping `gymnasium.make`'s two checks. `args[0]` is a free place for the env. */
static PyObject *call_env(PyObject *layer, PyObject *name, PyObject **args, size_t nargs, PyObject *keywords) {
    PyObject *env = attribute(layer, attributes_of(layer), NAME(env)), *method = NULL;
    for (int skipped = 0; env; skipped++) {
        PyObject *attributes = attributes_of(env);
        method = lookup(attributes, name);
        if (!method || skipped == 2 || !only_passes(method, env, attributes)) break;
        Py_SETREF(env, attribute(env, attributes, NAME(env)));
    }
    if (!env) return NULL;
    args[0] = env;
    Py_XINCREF(method);
    PyObject *result = method ? PyObject_Vectorcall(method, args + 1, nargs | PY_VECTORCALL_ARGUMENTS_OFFSET, keywords)
                              : PyObject_VectorcallMethod(name, args, nargs + 1, keywords);
    Py_XDECREF(method);
    Py_DECREF(env);
    return result;
}

static PyObject *call_below(PyObject *layer, PyObject *action) {
    return call_env(layer, NAME(step), (PyObject *[]){NULL, action}, 1, NULL);
}

/* Releases `result`, and returns it as a tuple of that length, as Python would unpack it. */
static PyObject *unpacked(PyObject *result, Py_ssize_t length) {
    if (result && !PyTuple_CheckExact(result)) Py_SETREF(result, PySequence_Tuple(result));
    if (!result || PyTuple_GET_SIZE(result) == length) return result;
    PyErr_Format(PyExc_ValueError, "Expected %zd values from the env, as in Gymnasium, but found %zd.", length,
                 PyTuple_GET_SIZE(result));
    Py_DECREF(result);
    return NULL;
}

static PyObject *step_below(PyObject *layer, PyObject *action) { return unpacked(call_below(layer, action), 5); }

static PyObject *reset_below(PyObject *layer, PyObject *seed, PyObject *options) {
    static PyObject *keywords;
    if (!keywords && !(keywords = PyTuple_Pack(2, NAME(seed), NAME(options)))) return NULL;
    return call_env(layer, NAME(reset), (PyObject *[]){NULL, seed, options}, 0, keywords);
}

/* Releases `result` and `value`, which is NULL after an error. Returns a copy with the value in that place. */
static PyObject *with_value(PyObject *result, Py_ssize_t place, PyObject *value) {
    PyObject *copy = value ? PyTuple_New(PyTuple_GET_SIZE(result)) : NULL;
    for (Py_ssize_t each = 0; copy && each < PyTuple_GET_SIZE(result); each++)
        PyTuple_SET_ITEM(copy, each, Py_NewRef(each == place ? value : PyTuple_GET_ITEM(result, each)));
    Py_XDECREF(value);
    Py_DECREF(result);
    return copy;
}

/* Releases what a call returned, and tells whether that was no error. */
static int succeeded(PyObject *returned) {
    Py_XDECREF(returned);
    return returned != NULL;
}

/* `owner.name += amount`, or `+= 1` if that is NULL. Returns the sum, or NULL with an error. */
static PyObject *sum_into(PyObject *owner, PyObject *name, PyObject *amount) {
    static PyObject *one;
    if (!one && !(one = PyLong_FromLong(1))) return NULL;
    PyObject *attributes = PyObject_GenericGetDict(owner, NULL);
    PyObject *value = attributes ? attribute(owner, attributes, name) : NULL;
    if (value) Py_SETREF(value, PyNumber_InPlaceAdd(value, amount ? amount : one));
    if (value && PyDict_SetItem(attributes, name, value) < 0) Py_CLEAR(value);
    Py_XDECREF(attributes);
    return value;
}

static int add_to(PyObject *owner, PyObject *name, PyObject *amount) {
    return succeeded(sum_into(owner, name, amount));
}

/* Wrappers that only pass calls on, once their flags are set. They are bound to a tuple of the flags' names. */

static PyObject *passing_step(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 3)) return NULL;
    if (!is_ready(attributes_of(args[0]), args[1])) Py_RETURN_NOTIMPLEMENTED;
    return call_below(args[0], args[2]);
}

static PyObject *passing_reset(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 4)) return NULL;
    if (!is_ready(attributes_of(args[0]), args[1])) Py_RETURN_NOTIMPLEMENTED;
    return reset_below(args[0], args[2], args[3]);
}

/* TimeLimit */

static PyObject *limited_step(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    PyObject *result = has_arguments(nargs, 2) ? step_below(args[0], args[1]) : NULL;
    if (!result) return NULL;
    PyObject *layer = args[0], *elapsed = sum_into(layer, NAME(_elapsed_steps), NULL);
    PyObject *limit = elapsed ? attribute(layer, attributes_of(layer), NAME(_max_episode_steps)) : NULL;
    int is_over = limit ? PyObject_RichCompareBool(elapsed, limit, Py_GE) : -1;
    Py_XDECREF(elapsed);
    Py_XDECREF(limit);
    return is_over ? with_value(result, 3, is_over < 0 ? NULL : Py_NewRef(Py_True)) : result;
}

static PyObject *limited_reset(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    PyObject *attributes = has_arguments(nargs, 3) ? attributes_of(args[0]) : NULL;
    if (!attributes || !store(attributes, NAME(_elapsed_steps), PyLong_FromLong(0))) return NULL;
    return reset_below(args[0], args[1], args[2]);
}

/* RecordEpisodeStatistics. It is bound to `finish(layer, info)`, for an episode's end. */
static PyObject *statistics_step(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    PyObject *result = has_arguments(nargs, 3) ? step_below(args[0], args[2]) : NULL;
    if (!result) return NULL;
    PyObject *layer = args[0], *info = PyTuple_GET_ITEM(result, 4);
    int added = add_to(layer, NAME(episode_returns), REWARD(result)) && add_to(layer, NAME(episode_lengths), NULL);
    int ended = added ? PyObject_IsTrue(TERMINATED(result)) : -1;
    if (!ended) ended = PyObject_IsTrue(TRUNCATED(result));
    if (ended < 0 || (ended && !succeeded(PyObject_CallFunctionObjArgs(args[1], layer, info, NULL)))) Py_CLEAR(result);
    return result;
}

/* Our own Monitor. It is bound to the recorder's `add`, whose work it does for a float within an episode. */
static PyObject *monitor_step(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    PyObject *result = has_arguments(nargs, 3) ? call_below(args[0], args[2]) : NULL;
    if (!result) return NULL;
    int is_usual = PyTuple_CheckExact(result) && PyTuple_GET_SIZE(result) == 5 && is_double(REWARD(result)) &&
                   is_false(TERMINATED(result)) && is_false(TRUNCATED(result));
    PyObject *recorder = Py_XNewRef(lookup(attributes_of(args[0]), NAME(recorder)));
    if (is_usual && has_method(recorder, NAME(add), args[1])) {
        PyObject *reward = PyNumber_Float(REWARD(result));
        if (!reward || !add_to(recorder, NAME(total), reward) || !add_to(recorder, NAME(length), NULL))
            Py_CLEAR(result);
        Py_XDECREF(reward);
    } else {
        Py_SETREF(result, PyObject_CallMethodOneArg(args[0], NAME(record), result));
    }
    Py_XDECREF(recorder);
    return result;
}

/* Wrappers that change one value. They are bound to the name of the layer's function for that, and to None or
   `shortcut(layer, value)`, which gives the same result sooner or else NotImplemented. */

static PyObject *changed(PyObject *const *args, PyObject *value) {
    PyObject *layer = args[0], *name = args[1], *shortcut = args[2];
    if (shortcut != Py_None) {
        PyObject *result = PyObject_Vectorcall(shortcut, (PyObject *[]){layer, value}, 2, NULL);
        if (result != Py_NotImplemented) return result;
        Py_DECREF(result);
    }
    return PyObject_CallMethodOneArg(layer, name, value);
}

static PyObject *action_step(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    PyObject *action = has_arguments(nargs, 4) ? changed(args, args[3]) : NULL;
    if (action) Py_SETREF(action, call_below(args[0], action));
    return action;
}

static PyObject *observation_step(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    PyObject *result = has_arguments(nargs, 4) ? step_below(args[0], args[3]) : NULL;
    return result ? with_value(result, 0, changed(args, PyTuple_GET_ITEM(result, 0))) : NULL;
}

static PyObject *observation_reset(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    PyObject *result = has_arguments(nargs, 5) ? unpacked(reset_below(args[0], args[3], args[4]), 2) : NULL;
    return result ? with_value(result, 0, changed(args, PyTuple_GET_ITEM(result, 0))) : NULL;
}

static PyObject *reward_step(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    PyObject *result = has_arguments(nargs, 4) ? step_below(args[0], args[3]) : NULL;
    return result ? with_value(result, 1, changed(args, REWARD(result))) : NULL;
}

/* NormalizeReward. It is bound to two functions of the layer, the reward and `terminated`: one for the usual
   case, which may return NotImplemented, and one for all others. */
static PyObject *normalizing_step(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    PyObject *result = has_arguments(nargs, 4) ? step_below(args[0], args[3]) : NULL;
    if (!result) return NULL;
    PyObject *values[] = {args[0], REWARD(result), TERMINATED(result)};
    PyObject *reward = PyObject_Vectorcall(args[1], values, 3, NULL);
    if (reward == Py_NotImplemented) Py_SETREF(reward, PyObject_Vectorcall(args[2], values, 3, NULL));
    return with_value(result, 1, reward);
}

EXTENSION(NULL, FUNCTION(passing_step), FUNCTION(passing_reset), FUNCTION(limited_step),
          FUNCTION(limited_reset), FUNCTION(statistics_step), FUNCTION(monitor_step), FUNCTION(action_step),
          FUNCTION(observation_step), FUNCTION(observation_reset), FUNCTION(reward_step), FUNCTION(normalizing_step),
          FUNCTION(flattened), FUNCTION(flattened_dict), FUNCTION(clipped_action), FUNCTION(normalized_observation),
          FUNCTION(normalized_reward))
