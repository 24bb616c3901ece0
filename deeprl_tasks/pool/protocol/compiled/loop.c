/* The worker's loop over its tasks. It is `TaskLoop._run_in_python`, with a short way for the usual result:
   a step that is not done, whose state fits the buffers and whose info has the same keys and types as the
   task's last one. Every other result goes to `TaskLoop._store`, so the checks and errors exist once. */
#include "step.h"

#include <math.h>

typedef struct {
    PyObject_HEAD
    PyObject *steps, *out, *one_per_task, *store;
    /* From `out`: a list of indices, the tree of the states' columns, and a list of `InfoForm`s. */
    PyObject *tasks, *states, *forms;
    PyObject *rewards, *ends, *returns, *lengths, *info_ids, *info_numbers;
    Py_buffer progress;
} Loop;

#define FIELDS(DO) \
    DO(steps) DO(out) DO(one_per_task) DO(store) DO(tasks) DO(states) DO(forms) \
    DO(rewards) DO(ends) DO(returns) DO(lengths) DO(info_ids) DO(info_numbers)
#define CELL(type, array, row) (*(type *)PyArray_GETPTR1(ARRAY(array), row))
enum { RUNNING };
enum { FORM_ID, FORM_KEYS, FORM_TYPES, FORM_CODES };

/* Whether `value` is an array such as this `Vector` of info_columns.py describes. */
static int is_vector(PyObject *value, PyObject *vector) {
    return is_plain_array(value) && PyArray_NDIM(ARRAY(value)) == 1 && PyArray_TYPE(ARRAY(value)) == NPY_FLOAT64 &&
           PyArray_DIM(ARRAY(value), 0) == PyLong_AsSsize_t(PyTuple_GET_ITEM(vector, 0));
}

/* The next four functions return 1 if they could do their work, and 0 if Python must. They set no error. */

static int read_integer(PyObject *number, int64_t *value) {
    if ((*value = PyLong_AsLongLong(number)) != -1 || !PyErr_Occurred()) return 1;
    PyErr_Clear();
    return 0;
}

static int write_leaf(PyArrayObject *column, Py_ssize_t row, PyObject *state) {
    char *cell = PyArray_GETPTR1(column, row);
    int axes = PyArray_NDIM(column) - 1;
    if (PyLong_CheckExact(state) || PyArray_IsScalar(state, Int64))
        return !axes && PyArray_TYPE(column) == NPY_INT64 && read_integer(state, (int64_t *)cell);
    PyArrayObject *array = ARRAY(state);
    if (!is_plain_array(state) || !is_plain_array((PyObject *)column) || PyArray_NDIM(array) != axes ||
        !PyArray_CompareLists(PyArray_DIMS(array), PyArray_DIMS(column) + 1, axes))
        return 0;
    if (PyArray_TYPE(array) == PyArray_TYPE(column)) return memcpy(cell, PyArray_DATA(array), PyArray_NBYTES(array)), 1;
    if (PyArray_TYPE(array) != NPY_FLOAT64 || PyArray_TYPE(column) != NPY_FLOAT32) return 0;
    const double *numbers = PyArray_DATA(array);
    for (npy_intp place = 0, count = PyArray_SIZE(array); place < count; place++)
        if (isinf(((float *)cell)[place] = (float)numbers[place])) return 0; /* it may have overflowed */
    return 1;
}

static int write_state(PyObject *columns, Py_ssize_t row, PyObject *state) {
    if (PyArray_Check(columns)) return write_leaf(ARRAY(columns), row, state);
    if (Py_TYPE(state) != Py_TYPE(columns) || PyObject_Length(state) != PyObject_Length(columns)) return 0;
    PyObject *key, *column, *part;
    Py_ssize_t place = 0;
    if (PyTuple_Check(columns)) {
        for (; place < PyTuple_GET_SIZE(columns); place++)
            if (!write_state(PyTuple_GET_ITEM(columns, place), row, PyTuple_GET_ITEM(state, place))) return 0;
    } else {
        while (PyDict_Next(columns, &place, &key, &column))
            if (!(part = PyDict_GetItem(state, key)) || !write_state(column, row, part)) return 0;
    }
    return 1;
}

static int write_info(Loop *loop, Py_ssize_t row, PyObject *info) {
    CELL(int64_t, loop->info_ids, row) = 0;
    if (info == Py_None) return 1;
    if (!PyDict_CheckExact(info)) return 0;
    if (!PyDict_GET_SIZE(info)) return 1;
    PyObject *form = PyList_GET_ITEM(loop->forms, row), *key, *value;
    if (form == Py_None || PyTuple_GET_SIZE(PyTuple_GET_ITEM(form, FORM_KEYS)) != PyDict_GET_SIZE(info)) return 0;
    int64_t *cell = &CELL(int64_t, loop->info_numbers, row);
    for (Py_ssize_t next = 0, place = 0; PyDict_Next(info, &next, &key, &value); place++, cell++) {
        PyObject *expected = PyTuple_GET_ITEM(PyTuple_GET_ITEM(form, FORM_KEYS), place);
        if (key != expected && (!PyUnicode_CheckExact(key) || PyUnicode_Compare(key, expected))) return 0;
        PyObject *type = PyTuple_GET_ITEM(PyTuple_GET_ITEM(form, FORM_TYPES), place);
        Py_UCS4 code = PyUnicode_READ_CHAR(PyTuple_GET_ITEM(form, FORM_CODES), place);
        if (code == 's' ? !is_vector(value, type) : (PyObject *)Py_TYPE(value) != type) return 0;
        switch (code) {
            case 's':
                memcpy(cell, PyArray_DATA(ARRAY(value)), PyArray_NBYTES(ARRAY(value)));
                cell += PyArray_DIM(ARRAY(value), 0) - 1;
                break;
            case 'd': memcpy(cell, &(double){PyFloat_AsDouble(value)}, sizeof *cell); break;
            case '?': *cell = 0, *(npy_bool *)cell = PyObject_IsTrue(value); break;
            default: if (!read_integer(value, cell)) return 0;
        }
    }
    return read_integer(PyTuple_GET_ITEM(form, FORM_ID), &CELL(int64_t, loop->info_ids, row));
}

static int store_usual(Loop *loop, Py_ssize_t row, PyObject *result) {
    if (!PyTuple_CheckExact(result) || PyTuple_GET_SIZE(result) != 4) return 0;
    PyObject *given = PyTuple_GET_ITEM(result, 1), *done = PyTuple_GET_ITEM(result, 2);
    if (done != Py_False && done != PyArrayScalar_False) return 0;
    double reward;
    int64_t whole;
    if (PyFloat_CheckExact(given) || Py_IS_TYPE(given, &PyDoubleArrType_Type)) reward = PyFloat_AS_DOUBLE(given);
    else if (Py_IS_TYPE(given, &PyFloatArrType_Type)) reward = PyArrayScalar_VAL(given, Float);
    else if (PyLong_CheckExact(given) && read_integer(given, &whole)) reward = (double)whole;
    else return 0;
    if (!write_state(loop->states, row, PyTuple_GET_ITEM(result, 0))) return 0;
    if (!write_info(loop, row, PyTuple_GET_ITEM(result, 3))) return 0;
    CELL(double, loop->rewards, row) = reward;
    CELL(double, loop->returns, row) += reward;
    CELL(int64_t, loop->lengths, row) += 1;
    CELL(uint8_t, loop->ends, row) = 0;
    return 1;
}

/* One row of an array that `can_split`, as `one_per_task` would give it. */
static PyObject *action_at(PyArrayObject *actions, Py_ssize_t place) {
    if (PyArray_NDIM(actions) == 1) return PyLong_FromLongLong(CELL(int64_t, actions, place));
    PyObject *action = PyArray_SimpleNew(PyArray_NDIM(actions) - 1, PyArray_DIMS(actions) + 1, PyArray_TYPE(actions));
    if (action) memcpy(PyArray_DATA(ARRAY(action)), PyArray_GETPTR1(actions, place), row_bytes(actions));
    return action;
}

static int can_split(PyObject *actions) {
    return is_plain_array(actions) &&
           (PyArray_NDIM(ARRAY(actions)) > 1 || (PyArray_NDIM(ARRAY(actions)) && PyArray_TYPE(ARRAY(actions)) == NPY_INT64));
}

/* Hands the present exception to `out.fail`, which raises it again if it is a Ctrl-C. */
static int report_failure(Loop *loop, Py_ssize_t row) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    PyObject *done = PyObject_CallMethod(loop->out, "fail", "nO", row, error);
    Py_XDECREF(type), Py_XDECREF(error), Py_XDECREF(traceback), Py_XDECREF(done);
    return done ? 0 : -1;
}

static int step_task(Loop *loop, Py_ssize_t row, PyObject *action) {
    ((volatile int64_t *)loop->progress.buf)[RUNNING] = PyLong_AsLongLong(PyList_GET_ITEM(loop->tasks, row));
    PyObject *step = Py_NewRef(PyList_GET_ITEM(loop->steps, row)), *result = PyObject_CallOneArg(step, action);
    Py_DECREF(step);
    if (result && !store_usual(loop, row, result)) Py_SETREF(result, PyObject_CallFunction(loop->store, "nO", row, result));
    if (!result) return report_failure(loop, row);
    Py_DECREF(result);
    return 0;
}

/* run(rows, actions) */
static PyObject *loop_run(Loop *loop, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 2)) return NULL;
    PyObject *rows = args[0], *listed = NULL;
    if (!can_split(args[1]) && !(listed = PyObject_CallOneArg(loop->one_per_task, args[1]))) return NULL;
    Py_ssize_t tasks = PyList_GET_SIZE(loop->steps), count = rows == Py_None ? tasks : PyObject_Length(rows);
    int failed = count < 0;
    if (!failed && (failed = PyObject_Length(listed ? listed : args[1]) != count))
        PyErr_Format(PyExc_ValueError, "Expected %zd actions, one per task.", count);
    for (Py_ssize_t place = 0; !failed && place < count; place++) {
        Py_ssize_t row = place;
        if (rows != Py_None) {
            PyObject *item = PySequence_GetItem(rows, place);
            row = item ? PyLong_AsSsize_t(item) : -1;
            Py_XDECREF(item);
        }
        PyObject *action = NULL;
        if (row < 0 || row >= tasks) PyErr_Format(PyExc_IndexError, "Expected rows below %zd.", tasks);
        else action = listed ? PySequence_GetItem(listed, place) : action_at(ARRAY(args[1]), place);
        failed = !action || step_task(loop, row, action) < 0;
        Py_XDECREF(action);
    }
    Py_XDECREF(listed);
    return failed ? NULL : Py_NewRef(Py_None);
}

/* Loop(steps, out, progress, one_per_task, store), where `out` is a `BatchOutputs`. */
static PyObject *loop_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Loop *loop = (Loop *)type->tp_alloc(type, 0);
    PyObject *steps, *out, *one_per_task, *store, *buffers = NULL;
    int ready = loop && PyArg_ParseTuple(args, "O!Ow*OO", &PyList_Type, &steps, &out, &loop->progress, &one_per_task, &store);
    if (ready) {
        loop->steps = Py_NewRef(steps), loop->out = Py_NewRef(out);
        loop->one_per_task = Py_NewRef(one_per_task), loop->store = Py_NewRef(store);
#define FROM(owner, name) (loop->name = PyObject_GetAttrString(owner, #name))
        ready = FROM(out, tasks) && FROM(out, states) && (loop->forms = PyObject_GetAttrString(out, "latest_forms")) &&
                (buffers = PyObject_GetAttrString(out, "buffers")) && FROM(buffers, rewards) && FROM(buffers, ends) &&
                FROM(buffers, returns) && FROM(buffers, lengths) && FROM(buffers, info_ids) && FROM(buffers, info_numbers);
    }
    Py_XDECREF(buffers);
    if (!ready) Py_CLEAR(loop);
    return (PyObject *)loop;
}

static int loop_traverse(Loop *loop, visitproc visit, void *arg) {
#define VISIT(name) Py_VISIT(loop->name);
    FIELDS(VISIT)
    return 0;
}

static int loop_clear(Loop *loop) {
#define CLEAR(name) Py_CLEAR(loop->name);
    FIELDS(CLEAR)
    return 0;
}

static void loop_dealloc(Loop *loop) {
    PyObject_GC_UnTrack(loop);
    loop_clear(loop);
    PyBuffer_Release(&loop->progress);
    Py_TYPE(loop)->tp_free(loop);
}

PyTypeObject LoopType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "deeprl_tasks.pool.protocol.compiled._step.Loop",
    .tp_doc = "Steps a batch's tasks in turn, and writes their results.",
    .tp_basicsize = sizeof(Loop),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = loop_new,
    .tp_traverse = (traverseproc)loop_traverse,
    .tp_clear = (inquiry)loop_clear,
    .tp_dealloc = (destructor)loop_dealloc,
    .tp_methods = (PyMethodDef[]){{"run", (PyCFunction)(void (*)(void))loop_run, METH_FASTCALL, NULL}, {NULL}},
};
