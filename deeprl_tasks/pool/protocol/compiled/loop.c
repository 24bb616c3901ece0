/* The worker's loop over its tasks. It is `TaskLoop._run_in_python`, with a short way for the usual result:
   a step that ends nothing, whose state fits the buffers and whose info is plain data. Every other result goes
   to `TaskLoop._store`, so the checks and errors exist once. */
#include "step.h"

#include <math.h>

typedef struct {
    PyObject_HEAD
    PyObject *steps, *out, *one_per_task, *store, *step_finished, *dump_member;
    /* From `out`: a list of indices, the tree of the states' columns, and its arrays. */
    PyObject *tasks, *states, *rewards, *ends, *returns, *lengths, *finished, *sizes, *cells;
    Py_buffer progress;
    /* Whether a task gets a numpy number, and not an int, from a flat array of actions. */
    int as_given;
} Loop;

#define FIELDS(DO) \
    DO(steps) DO(out) DO(one_per_task) DO(store) DO(step_finished) DO(dump_member) DO(tasks) DO(states) \
    DO(rewards) DO(ends) DO(returns) DO(lengths) DO(finished) DO(sizes) DO(cells)
#define CELL(type, array, row) (*(type *)PyArray_GETPTR1(ARRAY(array), row))
enum { RUNNING };

/* The next four functions return 1 if they could do their work, and 0 if Python must. Only a Ctrl-C sets an error. */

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
    CELL(int32_t, loop->sizes, row) = 0;
    if (info == Py_None) return 1;
    if (!PyDict_CheckExact(info)) return 0;
    if (!PyDict_GET_SIZE(info)) return 1;
    Py_ssize_t room = PyArray_DIM(ARRAY(loop->cells), 1);
    Py_ssize_t size = pack_into(&CELL(char, loop->cells, row), room, info, loop->dump_member);
    CELL(int32_t, loop->sizes, row) = (int32_t)size;
    return size != 0;
}

/* `result` has five values, or the four of a task's own `step`. In both, the flags lie between reward and info. */
static int store_usual(Loop *loop, Py_ssize_t row, PyObject *result) {
    Py_ssize_t last = PyTuple_CheckExact(result) ? PyTuple_GET_SIZE(result) - 1 : 0;
    if (last != 3 && last != 4) return 0;
    for (Py_ssize_t place = 2; place < last; place++)
        if (!is_false(PyTuple_GET_ITEM(result, place))) return 0;
    PyObject *given = PyTuple_GET_ITEM(result, 1);
    double reward;
    int64_t whole;
    if (is_double(given)) reward = PyFloat_AS_DOUBLE(given);
    else if (Py_IS_TYPE(given, &PyFloatArrType_Type)) reward = PyArrayScalar_VAL(given, Float);
    else if (PyLong_CheckExact(given) && read_integer(given, &whole)) reward = (double)whole;
    else return 0;
    if (!write_state(loop->states, row, PyTuple_GET_ITEM(result, 0))) return 0;
    if (!write_info(loop, row, PyTuple_GET_ITEM(result, last))) return 0;
    CELL(double, loop->rewards, row) = reward;
    CELL(double, loop->returns, row) += reward;
    CELL(int64_t, loop->lengths, row) += 1;
    CELL(uint8_t, loop->ends, row) = 0;
    return 1;
}

/* One row of an array that `can_split`, as `one_per_task` would give it. */
static PyObject *action_at(Loop *loop, PyArrayObject *actions, Py_ssize_t place) {
    if (PyArray_NDIM(actions) == 1 && loop->as_given) return PyArray_ToScalar(PyArray_GETPTR1(actions, place), actions);
    if (PyArray_NDIM(actions) == 1) return PyLong_FromLongLong(CELL(int64_t, actions, place));
    PyObject *action = PyArray_SimpleNew(PyArray_NDIM(actions) - 1, PyArray_DIMS(actions) + 1, PyArray_TYPE(actions));
    if (action) memcpy(PyArray_DATA(ARRAY(action)), PyArray_GETPTR1(actions, place), row_bytes(actions));
    return action;
}

static int can_split(PyObject *actions) {
    int axes = is_plain_array(actions) ? PyArray_NDIM(ARRAY(actions)) : 0;
    return axes > 1 || (axes && PyArray_TYPE(ARRAY(actions)) == NPY_INT64);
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
    PyObject *result;
    if (CELL(npy_bool, loop->finished, row)) {
        result = PyObject_CallFunction(loop->step_finished, "nO", row, action);
    } else {
        PyObject *step = Py_NewRef(PyList_GET_ITEM(loop->steps, row));
        result = PyObject_CallOneArg(step, action);
        Py_DECREF(step);
        if (result && !store_usual(loop, row, result))
            Py_SETREF(result, PyErr_Occurred() ? NULL : PyObject_CallFunction(loop->store, "nO", row, result));
    }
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
        else action = listed ? PySequence_GetItem(listed, place) : action_at(loop, ARRAY(args[1]), place);
        failed = !action || step_task(loop, row, action) < 0;
        Py_XDECREF(action);
    }
    Py_XDECREF(listed);
    return failed ? NULL : Py_NewRef(Py_None);
}

/* Loop(steps, out, progress, as_given, one_per_task, store, step_finished, dump_member), with a `BatchOutputs`. */
static PyObject *loop_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Loop *loop = (Loop *)type->tp_alloc(type, 0);
    PyObject *steps, *out, *one_per_task, *store, *step_finished, *dump_member, *buffers = NULL, *infos = NULL;
    int ready = loop && PyArg_ParseTuple(args, "O!Ow*pOOOO", &PyList_Type, &steps, &out, &loop->progress,
                                         &loop->as_given, &one_per_task, &store, &step_finished, &dump_member);
#define KEEP(name) (loop->name = Py_NewRef(name))
#define FROM(owner, name) (loop->name = PyObject_GetAttrString(owner, #name))
    ready = ready && KEEP(steps) && KEEP(out) && KEEP(one_per_task) && KEEP(store) && KEEP(step_finished) &&
            KEEP(dump_member) && FROM(out, tasks) && FROM(out, states) &&
            (buffers = PyObject_GetAttrString(out, "buffers")) && FROM(buffers, rewards) && FROM(buffers, ends) &&
            FROM(buffers, returns) && FROM(buffers, lengths) && FROM(buffers, finished) &&
            (infos = PyObject_GetAttrString(buffers, "infos")) && FROM(infos, sizes) && FROM(infos, cells);
    Py_XDECREF(buffers), Py_XDECREF(infos);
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
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "deeprl_tasks.pool.protocol.compiled._compiled.Loop",
    .tp_doc = "Steps a batch's tasks in turn, and writes their results.",
    .tp_basicsize = sizeof(Loop),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = loop_new,
    .tp_traverse = (traverseproc)loop_traverse,
    .tp_clear = (inquiry)loop_clear,
    .tp_dealloc = (destructor)loop_dealloc,
    .tp_methods = (PyMethodDef[]){{"run", (PyCFunction)(void (*)(void))loop_run, METH_FASTCALL, NULL}, {NULL}},
};
