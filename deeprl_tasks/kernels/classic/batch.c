/* Steps copies of many envs in one call, with their time limits, episode sums and resets. */
#include "physics.h"

/* The flags of `End`. */
enum { TERMINATED = 1, TRUNCATED = 2 };

/* The arrays of `Outputs`, in the order that `new_batch` takes them. */
enum { STATES, TERMINAL_STATES, REWARDS, RETURNS, FINAL_RETURNS, LENGTHS, FINAL_LENGTHS, ENDS, OUTPUTS };
static const int KINDS[] = {NPY_FLOAT, NPY_FLOAT, NPY_DOUBLE, NPY_DOUBLE, NPY_DOUBLE, NPY_INT64, NPY_INT64, NPY_UINT8};

typedef struct {
    AnyBody copy;
    /* NULL unless the row holds an env. */
    const Physics *physics;
    double range[2], time_limit;
    long long elapsed;
    /* `moved`: the env itself is behind its copy. `finished`: it awaits a reset. */
    bool doubles_actions, moved, finished;
} Row;

/* It lies in a bytearray. Its owner keeps the outputs and the envs' generators alive. */
typedef struct {
    npy_intp count, width, strides[OUTPUTS];
    char *outputs[OUTPUTS];
    Row rows[];
} Batch;

#define OUT(type, output) ((type *)(batch->outputs[output] + index * batch->strides[output]))

/* new_batch(*outputs), or None if their types or shapes are not the usual ones */
PyObject *new_batch(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, OUTPUTS)) return NULL;
    Batch head = {0};
    for (int output = 0; output < OUTPUTS; output++) {
        PyArrayObject *array = ARRAY(args[output]);
        bool holds_states = output <= TERMINAL_STATES;
        if (!PyArray_Check(args[output]) || !PyArray_ISBEHAVED(array) || PyArray_TYPE(array) != KINDS[output] ||
            PyArray_NDIM(array) != 1 + holds_states || (holds_states && PyArray_STRIDE(array, 1) != sizeof(float)))
            Py_RETURN_NONE;
        head.count = PyArray_DIM(ARRAY(args[STATES]), 0);
        head.width = PyArray_DIM(ARRAY(args[STATES]), 1);
        if (PyArray_DIM(array, 0) != head.count || (holds_states && PyArray_DIM(array, 1) != head.width))
            Py_RETURN_NONE;
        head.outputs[output] = PyArray_BYTES(array);
        head.strides[output] = PyArray_STRIDE(array, 0);
    }
    size_t size = sizeof(Batch) + head.count * sizeof(Row);
    PyObject *memory = PyByteArray_FromStringAndSize(NULL, size);
    if (memory) *(Batch *)memset(PyByteArray_AS_STRING(memory), 0, size) = head;
    return memory;
}

static Row *row_at(PyObject *memory, Py_ssize_t index) {
    Batch *batch = (Batch *)PyByteArray_AS_STRING(memory);
    if (0 <= index && index < batch->count) return &batch->rows[index];
    PyErr_Format(PyExc_IndexError, "Expected a row below %zd, but found %zd.", batch->count, index);
    return NULL;
}

/* read_row(batch, row, env, range, elapsed, time_limit, doubles_actions): whether the row can play the env */
PyObject *read_row(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    Row *row = has_arguments(nargs, 7) ? row_at(args[0], PyNumber_AsSsize_t(args[1], NULL)) : NULL;
    const Physics *physics = row ? physics_of(args[2]) : NULL;
    if (!physics) return NULL;
    PyObject *env = args[2];
    Body *body = &row->copy.body;
    *row = (Row){.elapsed = as_index(args[4]), .time_limit = PyFloat_AsDouble(args[5])};
    row->doubles_actions = args[6] == Py_True;
    if (PyErr_Occurred()) return NULL;
    if (physics->width == ((Batch *)PyByteArray_AS_STRING(args[0]))->width && row->elapsed >= 0 && !has_window(env) &&
        as_numbers(args[3], row->range, 2) && physics->read(body, env) && (body->generator = generator_of(env)))
        row->physics = physics;
    return PyBool_FromLong(row->physics != NULL);
}

/* write_row(batch, row, env): None if the row has not moved, else (elapsed, finished) */
PyObject *write_row(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    Row *row = has_arguments(nargs, 3) ? row_at(args[0], PyNumber_AsSsize_t(args[1], NULL)) : NULL;
    if (!row) return NULL;
    if (!row->moved) Py_RETURN_NONE;
    row->moved = false;
    if (!row->physics->write(&row->copy.body, args[2])) return NULL;
    return Py_BuildValue("LO", row->elapsed, row->finished ? Py_True : Py_False);
}

static bool step_row(Batch *batch, Row *row, Number action, bool autoreset) {
    const Physics *physics = row->physics;
    npy_intp index = row - batch->rows;
    if (!physics || (physics->actions && !(0 <= action.value && action.value < physics->actions))) {
        PyErr_Format(PyExc_ValueError, "Expected a restored task and one of its actions in row %zd.", index);
        return false;
    }
    Body *body = &row->copy.body;
    if (row->doubles_actions) action.value = clipped(2 * action.value, -2, 2);
    Outcome outcome = physics->advance(body, action);
    int end = (outcome.terminated ? TERMINATED : 0) | (++row->elapsed >= row->time_limit ? TRUNCATED : 0);
    row->moved = true;
    *OUT(npy_uint8, ENDS) = end;
    *OUT(double, REWARDS) = outcome.reward;
    *OUT(double, RETURNS) += outcome.reward;
    *OUT(npy_int64, LENGTHS) += 1;
    if (end) {
        physics->observe(body, OUT(float, TERMINAL_STATES));
        *OUT(double, FINAL_RETURNS) = *OUT(double, RETURNS);
        *OUT(npy_int64, FINAL_LENGTHS) = *OUT(npy_int64, LENGTHS);
        *OUT(double, RETURNS) = *OUT(npy_int64, LENGTHS) = 0;
        row->finished = !autoreset;
    }
    if (end && autoreset) {
        row->elapsed = 0;
        physics->restart(body, row->range);
    }
    physics->observe(body, OUT(float, STATES));
    return !(end && PyErr_Occurred());
}

/* step_rows(batch, rows or None, actions, autoreset) */
PyObject *step_rows(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 4)) return NULL;
    Batch *batch = (Batch *)PyByteArray_AS_STRING(args[0]);
    /* Every action is exact as a float64. */
    int bits = PyArray_Check(args[2]) ? Py_MIN(64, 8 * PyArray_ITEMSIZE(ARRAY(args[2]))) : 64;
    PyObject *actions = PyArray_FROM_OTF(args[2], NPY_DOUBLE, NPY_ARRAY_IN_ARRAY | NPY_ARRAY_FORCECAST);
    if (!actions) return NULL;
    PyObject *rows = args[1] == Py_None ? NULL : PyArray_FROM_OTF(args[1], NPY_INTP, NPY_ARRAY_IN_ARRAY);
    npy_intp count = rows ? PyArray_SIZE(ARRAY(rows)) : batch->count;
    if (!PyErr_Occurred() && PyArray_SIZE(ARRAY(actions)) != count)
        PyErr_Format(PyExc_ValueError, "Expected %zd actions, but found %R.", count, args[2]);

    bool is_well = !PyErr_Occurred();
    const double *values = PyArray_DATA(ARRAY(actions));
    for (npy_intp place = 0; is_well && place < count; place++) {
        Row *row = rows ? row_at(args[0], ((npy_intp *)PyArray_DATA(ARRAY(rows)))[place]) : &batch->rows[place];
        is_well = row && step_row(batch, row, (Number){values[place], bits}, args[3] == Py_True);
    }
    Py_DECREF(actions);
    Py_XDECREF(rows);
    return is_well ? Py_NewRef(Py_None) : NULL;
}
