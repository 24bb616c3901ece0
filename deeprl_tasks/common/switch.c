/* Points `random` and `np.random` at other generators. It copies no state, so it takes a few nanoseconds.
   switches.py explains the design, and has the twin in Python. */
#define IMPORTS_NUMPY
#include "../kernels/kernel.h"

#include <numpy/random/bitgen.h>

/* The part of a `RandomState` that decides its numbers. The rest is a cache and a lock. */
typedef struct {
    PyObject *bit_generator;
    bitgen_t bitgen;
    bitgen_t *own_bitgen; /* always points at the member above */
    int has_gauss;
    double gauss;
} Source;

typedef struct {
    PyObject_HEAD
    void *methods;
    Source source;
} RandomState;

typedef struct Switch {
    PyObject_HEAD
    /* What `random.random` and `random.getrandbits` are bound to while this switch is on. */
    PyObject *python[2];
    RandomState *numpy;
    /* The bytes of the two generators at the latest `moved`. */
    PyObject *seen[2];
    /* How often it has been entered, and the switch that was on before. */
    int depth;
    struct Switch *outer;
} Switch;

static PyCFunctionObject *draws[2];
static RandomState *global;
/* The switch that is on. It holds the process's generators meanwhile. */
static Switch *active;

/* Pools in several threads share the above. Two exchanges at once would lose a generator. */
#ifdef Py_GIL_DISABLED
static PyMutex mutex;
#define LOCKED(statement) PyMutex_Lock(&mutex), statement, PyMutex_Unlock(&mutex)
#else
#define LOCKED(statement) statement
#endif

static inline void exchange(Switch *self) {
    for (int each = 0; each < 2; each++) {
        PyObject *bound = draws[each]->m_self;
        draws[each]->m_self = self->python[each];
        self->python[each] = bound;
    }
    Source *one = &global->source, *other = &self->numpy->source, held = *one;
    *one = *other;
    *other = held;
    one->own_bitgen = &one->bitgen;
    other->own_bitgen = &other->bitgen;
}

static inline void activate(Switch *self) {
    if (active) exchange(active);
    if ((active = self)) exchange(self);
}

static inline void enter(Switch *self) {
    if (self->depth++) return;
    LOCKED((self->outer = (Switch *)Py_XNewRef(active), activate(self)));
}

static inline void leave(Switch *self) {
    if (--self->depth) return;
    /* The outer one may be another thread's, and have been left since. */
    LOCKED(activate(self->outer && self->outer->depth ? self->outer : NULL));
    Py_CLEAR(self->outer);
}

static PyObject *switch_enter(Switch *self, PyObject *unused) {
    enter(self);
    Py_RETURN_NONE;
}

static PyObject *switch_exit(Switch *self, PyObject *unused) {
    leave(self);
    Py_RETURN_NONE;
}

static PyObject *call_inside(PyObject *pair, PyObject *const *args, Py_ssize_t nargs) {
    Switch *self = (Switch *)PyTuple_GET_ITEM(pair, 0);
    enter(self);
    PyObject *result = PyObject_Vectorcall(PyTuple_GET_ITEM(pair, 1), args, nargs, NULL);
    leave(self);
    return result;
}

static PyObject *switch_around(Switch *self, PyObject *function) {
    static PyMethodDef method = {"inside", (PyCFunction)(void (*)(void))call_inside, METH_FASTCALL};
    PyObject *pair = PyTuple_Pack(2, self, function);
    PyObject *inside = pair ? PyCFunction_New(&method, pair) : NULL;
    Py_XDECREF(pair);
    return inside;
}

/* Whether the object differs from `*seen`, which is brought up to date. Both generators have their states inline. */
static int has_moved(PyObject *object, PyObject **seen) {
    const char *body = (char *)(object + 1);
    Py_ssize_t size = Py_TYPE(object)->tp_basicsize - sizeof *object;
    if (*seen && PyBytes_GET_SIZE(*seen) == size && !memcmp(PyBytes_AS_STRING(*seen), body, size)) return 0;
    Py_XSETREF(*seen, PyBytes_FromStringAndSize(body, size));
    return 1;
}

/* For Python's generator, its bytes stand for true. */
static PyObject *switch_moved(Switch *self, PyObject *unused) {
    enter(self);
    int python = has_moved(draws[0]->m_self, &self->seen[0]);
    int numpy = has_moved(global->source.bit_generator, &self->seen[1]);
    leave(self);
    return PyErr_Occurred() ? NULL : PyTuple_Pack(2, python ? self->seen[0] : Py_False, numpy ? Py_True : Py_False);
}

static int is_laid_out(RandomState *state) {
    return Py_TYPE(state)->tp_basicsize >= (Py_ssize_t)sizeof *state &&
           state->source.own_bitgen == &state->source.bitgen;
}

/* Switch(python, numpy, random.random, random.getrandbits, numpy's global RandomState) */
static PyObject *switch_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *python, *functions[2];
    RandomState *numpy, *shared;
    if (!PyArg_ParseTuple(args, "OOO!O!O", &python, &numpy, &PyCFunction_Type, functions, &PyCFunction_Type,
                          functions + 1, &shared))
        return NULL;
    if (!is_laid_out(numpy) || !is_laid_out(shared))
        return PyErr_Format(PyExc_TypeError, "Expected a RandomState of another layout.");
    Switch *self = (Switch *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->numpy = (RandomState *)Py_NewRef(numpy);
    if (!global) global = (RandomState *)Py_NewRef(shared);
    for (int each = 0; each < 2; each++) {
        if (!draws[each]) draws[each] = (PyCFunctionObject *)Py_NewRef(functions[each]);
        self->python[each] = Py_NewRef(python);
    }
    return (PyObject *)self;
}

static void switch_dealloc(Switch *self) {
    if (self == active) LOCKED(activate(NULL));
    for (int each = 0; each < 2; each++) {
        Py_DECREF(self->python[each]);
        Py_XDECREF(self->seen[each]);
    }
    Py_DECREF(self->numpy);
    Py_XDECREF(self->outer);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"__enter__", (PyCFunction)switch_enter, METH_NOARGS},
    {"__exit__", (PyCFunction)switch_exit, METH_VARARGS},
    {"around", (PyCFunction)switch_around, METH_O},
    {"moved", (PyCFunction)switch_moved, METH_NOARGS},
    {NULL},
};

static PyTypeObject SwitchType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "deeprl_tasks.common._compiled.Switch",
    .tp_basicsize = sizeof(Switch),
    .tp_new = switch_new,
    .tp_dealloc = (destructor)switch_dealloc,
    .tp_methods = methods,
};

EXTENSION(TYPES(&SwitchType), {NULL})
