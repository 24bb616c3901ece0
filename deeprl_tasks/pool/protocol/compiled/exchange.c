/* The exchange: how a caller hands steps to its workers and hears that they are done, in shared memory.

   Each worker has a slot. The caller fills it and raises `posted`; the worker makes `answered` equal to that
   when it is done. These two numbers are the whole truth, so a worker may be killed at any instant. A request
   or a reply that the slot cannot hold goes through the pipe, and the slot only says so.

   Both sides poll for a while, since waking from sleep takes longer than a cheap step. Then they sleep on a
   `Bell`. All workers sleep on one word, `requests`, so one system call can wake them all. The caller sleeps on
   `answers`, and says at which count it wants to be woken.

   No wake-up is lost. A sleeper reads the word, says that it is asleep, looks at the slots once more, and has
   the kernel sleep only if the word is unchanged. A waker changes the slot, then the word, and then looks for
   sleepers. All of these accesses are sequentially consistent, so one side always sees the other's. They also
   order the plain memory around them, on any processor. */
#include "step.h"
#include "waiting.h"

#define POLL_TIME (2 * MILLISECONDS)
#define BRIEF_POLL_TIME (300 * MICROSECONDS)
#define LONGEST_POLL_TIME (5 * MILLISECONDS)
/* How long each side sleeps before it looks whether the other has closed its pipe. */
#define CALLER_SLEEP_TIME (5 * MILLISECONDS)
#define WORKER_SLEEP_TIME (500 * MILLISECONDS)
/* A poller that yields to a busy program waits out that program's whole time slice, where a sleeper would be
   woken ahead of it. So whoever often sees its news this late stops polling for a while. */
#define LATE_TIME (700 * MICROSECONDS)
#define PAUSE_TIME (250 * MILLISECONDS)
enum { LATE_WEIGHT = 8, TOO_OFTEN_LATE = 24 };

enum { CACHE_LINE = 128, MOST_AXES = 6, ALL_TASKS = -1, IN_PIPE = -2 };

/* Shared by all workers of a pool. */
typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint32_t requests;
    _Alignas(CACHE_LINE) _Atomic uint32_t answers;
    _Atomic uint32_t wake_at, caller_asleep;
    uint64_t bell_name;
} Counters;

typedef struct {
    int64_t progress[CACHE_LINE / 8]; /* Python's */
    /* Written by the caller. `tasks` is the number of indices that precede the actions in `data`. */
    _Alignas(CACHE_LINE) _Atomic uint32_t posted;
    int32_t tasks, type, axes;
    uint64_t bell_name;
    int64_t posted_at;
    npy_intp shape[MOST_AXES];
    /* Written by the worker, but the caller clears `has_message`. */
    _Alignas(CACHE_LINE) _Atomic uint32_t answered;
    _Atomic uint32_t asleep, has_message;
    _Atomic int32_t core;
    _Atomic int64_t answered_at;
    _Alignas(CACHE_LINE) char data[];
} SlotMemory;

/* One side's view of a slot. */
typedef struct {
    PyObject_HEAD
    Py_buffer counters_buffer, buffer;
    Counters *counters;
    SlotMemory *memory;
    PyObject *all_tasks;
    Bell worker_bell, caller_bell;
    Py_ssize_t pipe;
    int pipe_closed, lateness;
    int64_t paused_until;
    /* The worker's: when its last request came, and how long it had waited for that. */
    int64_t began, waited;
} Slot;

static int is_answered(Slot *slot) { return slot->memory->answered == slot->memory->posted; }

static int has_closed_pipe(Slot *slot) { return slot->pipe_closed |= is_hung_up(slot->pipe); }

static void note_delay(Slot *slot, int64_t sent_at, int64_t seen_at) {
    slot->lateness += seen_at - sent_at > LATE_TIME ? LATE_WEIGHT : -(slot->lateness > 0);
    if (slot->lateness >= TOO_OFTEN_LATE) slot->lateness = 0, slot->paused_until = seen_at + PAUSE_TIME;
}

/* The caller's side */

static int can_hold(Slot *slot, PyObject *actions, Py_ssize_t rows, Py_ssize_t indices) {
    Py_ssize_t room = slot->buffer.len - sizeof(SlotMemory) - indices * sizeof(int64_t);
    return is_plain_array(actions) && PyArray_NDIM(ARRAY(actions)) && PyArray_NDIM(ARRAY(actions)) <= MOST_AXES &&
           rows * row_bytes(ARRAY(actions)) <= room;
}

static void write_actions(SlotMemory *memory, PyArrayObject *actions, npy_intp first, npy_intp rows, char *target) {
    memory->type = PyArray_TYPE(actions), memory->axes = PyArray_NDIM(actions);
    memcpy(memory->shape, PyArray_DIMS(actions), memory->axes * sizeof(npy_intp));
    memory->shape[0] = rows;
    memcpy(target, PyArray_BYTES(actions) + first * row_bytes(actions), rows * row_bytes(actions));
}

/* Tells the workers of these slots, which have been filled, to start. */
static void publish(Slot *const *slots, Py_ssize_t count) {
    int64_t time = now();
    Bell *sleepers = NULL;
    for (Py_ssize_t place = 0; place < count; place++) {
        slots[place]->memory->posted_at = time;
        slots[place]->memory->posted++;
    }
    slots[0]->counters->requests++;
    for (Py_ssize_t place = 0; place < count; place++) {
        if (!slots[place]->memory->asleep) continue;
        slots[place]->worker_bell.next = sleepers;
        sleepers = &slots[place]->worker_bell;
    }
    if (sleepers) ring(sleepers);
}

/* A new tuple of these slots, so that closing the pool meanwhile cannot free them. */
static PyObject *checked_slots(PyObject *listed) {
    PyObject *slots = PySequence_Tuple(listed);
    int valid = slots && PyTuple_GET_SIZE(slots);
    for (Py_ssize_t place = 0; valid && place < PyTuple_GET_SIZE(slots); place++)
        valid = Py_IS_TYPE(PyTuple_GET_ITEM(slots, place), &SlotType);
    if (slots && !valid) PyErr_SetString(PyExc_TypeError, "Expected at least one slot."), Py_DECREF(slots);
    return valid ? slots : NULL;
}

/* post_all(slots, sizes, actions) gives each slot that many of the actions. False if they do not fit. */
PyObject *post_all(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    PyObject *held = has_arguments(nargs, 3) ? checked_slots(args[0]) : NULL, *sizes = held ? args[1] : NULL;
    if (!held) return NULL;
    Slot **slots = (Slot **)PySequence_Fast_ITEMS(held);
    Py_ssize_t count = PyTuple_GET_SIZE(held), first = 0;
    int fits = PyList_Check(sizes) && PyList_GET_SIZE(sizes) == count;
    for (Py_ssize_t place = 0; fits && place < count; place++) {
        Py_ssize_t rows = PyLong_AsSsize_t(PyList_GET_ITEM(sizes, place));
        fits = rows > 0 && can_hold(slots[place], args[2], rows, 0) && first + rows <= PyArray_DIM(ARRAY(args[2]), 0);
        if (!fits) break;
        slots[place]->memory->tasks = ALL_TASKS;
        write_actions(slots[place]->memory, ARRAY(args[2]), first, rows, slots[place]->memory->data);
        first += rows;
    }
    if (fits) publish(slots, count);
    Py_DECREF(held);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(fits);
}

/* post(tasks, actions) posts a step. A range stands for all the worker's tasks. False if it does not fit. */
static PyObject *slot_post(Slot *slot, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 2)) return NULL;
    int all = PyRange_Check(args[0]);
    Py_ssize_t rows = PyObject_Length(args[0]), indices = all ? 0 : rows;
    if (rows < 0) return NULL;
    if (!(all || PyList_Check(args[0])) || !can_hold(slot, args[1], rows, indices) ||
        PyArray_DIM(ARRAY(args[1]), 0) != rows)
        Py_RETURN_FALSE;
    int64_t *index = (int64_t *)slot->memory->data;
    for (Py_ssize_t place = 0; place < indices; place++)
        if ((*index++ = PyLong_AsLongLong(PyList_GET_ITEM(args[0], place))) == -1 && PyErr_Occurred()) return NULL;
    slot->memory->tasks = all ? ALL_TASKS : (int32_t)indices;
    write_actions(slot->memory, ARRAY(args[1]), 0, rows, (char *)index);
    publish(&slot, 1);
    Py_RETURN_TRUE;
}

static PyObject *slot_post_message(Slot *slot, PyObject *unused) {
    slot->memory->tasks = IN_PIPE;
    publish(&slot, 1);
    Py_RETURN_NONE;
}

static PyObject *slot_message_read(Slot *slot, PyObject *unused) {
    slot->memory->has_message = 0;
    Py_RETURN_NONE;
}

/* How many more answers end the wait: those of all these slots, or of any one. */
static uint32_t missing_answers(Slot *const *slots, Py_ssize_t count, int all) {
    uint32_t unanswered = 0;
    for (Py_ssize_t place = 0; place < count; place++) unanswered += !is_answered(slots[place]);
    return all ? unanswered : unanswered == count;
}

/* Whether two of the workers share a core while none is on the caller's. Linux moves a worker only to a
   core that is idle, so the caller must then sleep rather than poll. */
static int keeps_a_core_from_workers(Slot *const *slots, Py_ssize_t count) {
    int own = present_core(), shared = 0;
    for (Py_ssize_t place = 0; place < count; place++) {
        int core = slots[place]->memory->core;
        if (core == own) return 0;
        for (Py_ssize_t other = 0; other < place && !shared; other++) shared = slots[other]->memory->core == core;
    }
    return shared;
}

static int poll_for_answers(Slot *const *slots, Py_ssize_t count, int all) {
    int64_t began = now(), time = began, latest = 0;
    if (began < slots[0]->paused_until || keeps_a_core_from_workers(slots, count)) return 0;
    for (; missing_answers(slots, count, all); time = now()) {
        if (time - began > POLL_TIME) return 0;
        yield_core(); /* without this, polling collapses when processes outnumber cores */
    }
    for (Py_ssize_t place = 0; place < count; place++) latest = Py_MAX(latest, slots[place]->memory->answered_at);
    note_delay(slots[0], Py_MAX(began, latest), time);
    return 1;
}

/* Returns 1 if the answers have come or a worker has closed its pipe, and 0 if there is reason to go on. */
static int sleep_for_answers(Slot *const *slots, Py_ssize_t count, int all) {
    Counters *counters = slots[0]->counters;
    /* Read first, so that an answer which is counted twice makes the wake-up early, never late. */
    uint32_t answers = counters->answers, missing = missing_answers(slots, count, all);
    if (!missing) return 1;
    counters->wake_at = answers + missing;
    counters->caller_asleep = 1;
    sleep_on(&slots[0]->caller_bell, answers, CALLER_SLEEP_TIME);
    counters->caller_asleep = 0;
    if (!missing_answers(slots, count, all)) return 1;
    for (Py_ssize_t place = 0; place < count; place++)
        if (!is_answered(slots[place]) && has_closed_pipe(slots[place])) return 1;
    return 0;
}

/* wait_for_slots(slots, all, seconds, polls) waits for the answers of all these slots, or of any one.
   True if all have answered, and none has a message in its pipe. */
PyObject *wait_for_slots(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 4)) return NULL;
    double seconds = PyFloat_AsDouble(args[2]);
    PyObject *held = PyErr_Occurred() ? NULL : checked_slots(args[0]);
    if (!held) return NULL;
    Slot **slots = (Slot **)PySequence_Fast_ITEMS(held);
    Py_ssize_t count = PyTuple_GET_SIZE(held);
    int all = args[1] == Py_True, interrupted = 0, quiet = 1;
    int over = seconds <= 0 || !missing_answers(slots, count, all);
    if (!over && args[3] == Py_True) {
        Py_BEGIN_ALLOW_THREADS over = poll_for_answers(slots, count, all);
        Py_END_ALLOW_THREADS
    }
    int64_t deadline = over ? 0 : now() + (int64_t)(seconds * SECONDS);
    while (!over && !(interrupted = PyErr_CheckSignals())) {
        Py_BEGIN_ALLOW_THREADS over = sleep_for_answers(slots, count, all) || now() > deadline;
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t place = 0; place < count; place++)
        quiet &= is_answered(slots[place]) && !slots[place]->memory->has_message;
    Py_DECREF(held);
    return interrupted ? NULL : PyBool_FromLong(quiet);
}

static PyObject *slot_answered(Slot *slot, void *unused) { return PyBool_FromLong(is_answered(slot)); }

/* Whether the pipe has a reply, or else its end. */
static PyObject *slot_has_message(Slot *slot, void *unused) {
    return PyBool_FromLong(is_answered(slot) ? slot->memory->has_message != 0 : slot->pipe_closed);
}

/* The worker's side */

static void poll_for_request(Slot *slot, int64_t idle_since) {
    /* The other workers may need as long again to catch up. A quick caller is held up only by a small policy. */
    int64_t time = BRIEF_POLL_TIME + idle_since - slot->began;
    if (slot->waited < LONGEST_POLL_TIME / 2) time += POLL_TIME + 2 * slot->waited;
    int64_t until = idle_since < slot->paused_until ? 0 : idle_since + Py_MIN(time, LONGEST_POLL_TIME);
    while (is_answered(slot) && now() < until) yield_core();
    if (until && !is_answered(slot)) note_delay(slot, slot->memory->posted_at, now());
}

static void sleep_for_request(Slot *slot) {
    uint32_t requests = slot->counters->requests;
    slot->memory->asleep = 1;
    if (is_answered(slot)) sleep_on(&slot->worker_bell, requests, WORKER_SLEEP_TIME);
    slot->memory->asleep = 0;
    if (is_answered(slot)) has_closed_pipe(slot);
}

/* next_request() waits, and returns a step's (tasks, actions), or None if the pipe must be read. */
static PyObject *slot_next_request(Slot *slot, PyObject *unused) {
    SlotMemory *memory = slot->memory;
    int64_t idle_since = now();
    Py_BEGIN_ALLOW_THREADS poll_for_request(slot, idle_since);
    Py_END_ALLOW_THREADS
    while (is_answered(slot) && !slot->pipe_closed) {
        if (PyErr_CheckSignals()) return NULL;
        Py_BEGIN_ALLOW_THREADS sleep_for_request(slot);
        Py_END_ALLOW_THREADS
    }
    slot->began = now(), slot->waited = slot->began - idle_since;
    if (is_answered(slot) || memory->tasks == IN_PIPE) Py_RETURN_NONE;

    const int64_t *index = (int64_t *)memory->data;
    PyObject *tasks = memory->tasks == ALL_TASKS ? Py_NewRef(slot->all_tasks) : PyList_New(memory->tasks);
    for (int32_t place = 0; tasks && place < memory->tasks; place++) {
        PyObject *task = PyLong_FromLongLong(*index++);
        if (!task || PyList_SetItem(tasks, place, task) < 0) Py_CLEAR(tasks);
    }
    PyObject *actions = tasks ? PyArray_SimpleNew(memory->axes, memory->shape, memory->type) : NULL;
    if (actions) memcpy(PyArray_DATA(ARRAY(actions)), index, PyArray_NBYTES(ARRAY(actions)));
    PyObject *step = actions ? PyTuple_Pack(2, tasks, actions) : NULL;
    Py_XDECREF(tasks), Py_XDECREF(actions);
    return step;
}

/* answer(has_message) */
static PyObject *slot_answer(Slot *slot, PyObject *has_message) {
    SlotMemory *memory = slot->memory;
    Counters *counters = slot->counters;
    atomic_store_explicit(&memory->core, present_core(), memory_order_relaxed);
    atomic_store_explicit(&memory->answered_at, now(), memory_order_relaxed);
    atomic_store_explicit(&memory->has_message, has_message == Py_True, memory_order_relaxed);
    memory->answered = memory->posted;
    uint32_t answers = ++counters->answers;
    if (counters->caller_asleep && (int32_t)(answers - counters->wake_at) >= 0) ring(&slot->caller_bell);
    Py_RETURN_NONE;
}

static int open_slot(Slot *slot, PyObject *args) {
    if (!PyArg_ParseTuple(args, "w*w*n", &slot->counters_buffer, &slot->buffer, &slot->pipe)) return 0;
    if ((size_t)slot->counters_buffer.len < sizeof(Counters) || (size_t)slot->buffer.len < sizeof(SlotMemory))
        return PyErr_SetString(PyExc_ValueError, "The memory is too small for a slot."), 0;
    slot->counters = slot->counters_buffer.buf, slot->memory = slot->buffer.buf;
    return open_bell(&slot->worker_bell, &slot->counters->requests, &slot->memory->bell_name) &&
           open_bell(&slot->caller_bell, &slot->counters->answers, &slot->counters->bell_name) &&
           (slot->all_tasks = PyObject_CallFunction((PyObject *)&PyRange_Type, "i", 0));
}

/* Slot(counters, memory, pipe). `pipe` is this side's end for reading. The caller makes its own first. */
static PyObject *slot_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Slot *slot = (Slot *)type->tp_alloc(type, 0);
    if (slot && !open_slot(slot, args)) Py_CLEAR(slot);
    return (PyObject *)slot;
}

static void slot_dealloc(Slot *slot) {
    PyBuffer_Release(&slot->counters_buffer), PyBuffer_Release(&slot->buffer);
    close_bell(&slot->worker_bell), close_bell(&slot->caller_bell);
    Py_XDECREF(slot->all_tasks);
    Py_TYPE(slot)->tp_free(slot);
}

PyTypeObject SlotType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "deeprl_tasks.pool.protocol.compiled._compiled.Slot",
    .tp_doc = "The caller's or the worker's view of one worker's part of the exchange.",
    .tp_basicsize = sizeof(Slot),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = slot_new,
    .tp_dealloc = (destructor)slot_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"post", (PyCFunction)(void (*)(void))slot_post, METH_FASTCALL, NULL},
        {"post_message", (PyCFunction)slot_post_message, METH_NOARGS, NULL},
        {"message_read", (PyCFunction)slot_message_read, METH_NOARGS, NULL},
        {"next_request", (PyCFunction)slot_next_request, METH_NOARGS, NULL},
        {"answer", (PyCFunction)slot_answer, METH_O, NULL},
        {NULL},
    },
    .tp_getset = (PyGetSetDef[]){
        {"answered", (getter)slot_answered}, {"has_message", (getter)slot_has_message}, {NULL},
    },
};
