/* FastMethod: a kernel's `step` or `reset`, as it lies in a layer's `__dict__`. Each call first makes sure that
   the kernel still stands in for the code that the layer has now. If not, or if the kernel returns
   NotImplemented, the method of the layer's class runs. */
#define IMPORTS_NUMPY
#include "kernel.h"

#include <structmember.h>

static int has_original_class(FastMethod *method) {
    PyTypeObject *type = Py_TYPE(method->layer);
    if (has_checked_class(method)) return 1;
    if (type != method->kind) return 0;
    PyObject *name, *original;
    for (Py_ssize_t place = 0; PyDict_Next(method->originals, &place, &name, &original);) {
        PyObject *found = PyObject_GetAttr((PyObject *)type, name);
        if (!found) PyErr_Clear();
        Py_XDECREF(found);
        if ((found ? found : Py_None) != original) return 0;
    }
    method->class_version = type->tp_version_tag;
    return 1;
}

static int applies(FastMethod *method) {
    if (!has_original_class(method)) return 0;
    if (PyDict_GET_SIZE(method->originals) == 1) return 1;
    PyObject *attributes = PyObject_GenericGetDict(method->layer, NULL), *name;
    int replaced = !attributes;
    /* The first name is the method's own. Whoever has put something in its place may still call it. */
    for (Py_ssize_t place = 1; !replaced && PyDict_Next(method->originals, &place, &name, NULL);)
        replaced = PyDict_Contains(attributes, name);
    Py_XDECREF(attributes);
    if (replaced) PyErr_Clear();
    return !replaced;
}

static PyObject *class_method(FastMethod *method, void *unused) {
    PyObject *function = PyObject_GetAttr((PyObject *)Py_TYPE(method->layer), method->name);
    if (!function || !Py_TYPE(function)->tp_descr_get) return function;
    Py_SETREF(function, Py_TYPE(function)->tp_descr_get(function, method->layer, (PyObject *)Py_TYPE(method->layer)));
    return function;
}

#define MOST_BOUND 6

static PyObject *call_function(FastMethod *method, PyObject *const *args, size_t nargs) {
    if (!method->code) return PyObject_Vectorcall(method->function, args, nargs, NULL);
    PyObject *all[MOST_BOUND + 2];
    Py_ssize_t count = 0;
    for (; count < PyTuple_GET_SIZE(method->bound); count++) all[count] = PyTuple_GET_ITEM(method->bound, count);
    for (Py_ssize_t place = 0; place < PyVectorcall_NARGS(nargs); place++) all[count++] = args[place];
    return method->code(method->module, all, count);
}

/* Python's way through a `partial` takes as long as a simple wrapper's whole step. */
static void find_code(FastMethod *method) {
    if (strcmp(Py_TYPE(method->function)->tp_name, "functools.partial")) return;
    PyObject *function = PyObject_GetAttr(method->function, NAME(func));
    PyObject *keywords = function ? PyObject_GetAttr(method->function, NAME(keywords)) : NULL;
    method->bound = keywords ? PyObject_GetAttr(method->function, NAME(args)) : NULL;
    if (method->bound && PyTuple_GET_SIZE(method->bound) <= MOST_BOUND && !PyDict_GET_SIZE(keywords) &&
        PyCFunction_Check(function) && PyCFunction_GET_FLAGS(function) == METH_FASTCALL) {
        method->code = (CFunction *)(void (*)(void))PyCFunction_GET_FUNCTION(function);
        method->module = PyCFunction_GET_SELF(function);
    }
    Py_XDECREF(function);
    Py_XDECREF(keywords);
    PyErr_Clear();
}

/* Tries the kernel with `usual`, if the arguments could be put into that form, and else the class's method. */
static PyObject *run(FastMethod *method, PyObject *const *usual, size_t count, PyObject *const *args, size_t nargs,
                     PyObject *keywords) {
    if (usual && applies(method)) {
        if (Py_EnterRecursiveCall(" in a kernel")) return NULL;
        PyObject *result = call_function(method, usual, count);
        Py_LeaveRecursiveCall();
        if (result != Py_NotImplemented) return result;
        Py_DECREF(result);
    }
    PyObject *own = class_method(method, NULL);
    if (own) Py_SETREF(own, PyObject_Vectorcall(own, args, nargs, keywords));
    return own;
}

static PyObject *call_step(PyObject *method, PyObject *const *args, size_t nargs, PyObject *keywords) {
    int is_usual = PyVectorcall_NARGS(nargs) == 1 && !keywords;
    return run((FastMethod *)method, is_usual ? args : NULL, nargs, args, nargs, keywords);
}

static PyObject *call_reset(PyObject *method, PyObject *const *args, size_t nargs, PyObject *keywords) {
    PyObject *seed_and_options[] = {Py_None, Py_None};
    int is_usual = PyVectorcall_NARGS(nargs) == 0;
    for (Py_ssize_t place = 0; is_usual && keywords && place < PyTuple_GET_SIZE(keywords); place++) {
        PyObject *keyword = PyTuple_GET_ITEM(keywords, place);
        if (keyword == NAME(seed)) seed_and_options[0] = args[place];
        else if (keyword == NAME(options)) seed_and_options[1] = args[place];
        else is_usual = 0;
    }
    return run((FastMethod *)method, is_usual ? seed_and_options : NULL, 2, args, nargs, keywords);
}

/* FastMethod(layer, name, function, originals) */
static PyObject *method_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *layer, *name, *function, *originals;
    if (!PyArg_ParseTuple(args, "OUOO!", &layer, &name, &function, &PyDict_Type, &originals)) return NULL;
    FastMethod *method = (FastMethod *)type->tp_alloc(type, 0);
    if (!method) return NULL;
    method->call = PyUnicode_CompareWithASCIIString(name, "reset") ? call_step : call_reset;
    method->layer = Py_NewRef(layer);
    method->kind = Py_TYPE(layer);
    method->name = Py_NewRef(name);
    method->function = Py_NewRef(function);
    method->originals = Py_NewRef(originals);
    find_code(method);
    return (PyObject *)method;
}

/* No `tp_clear`, as for Python's bound methods: clearing the layer's dict breaks the cycle. */
static int method_traverse(FastMethod *method, visitproc visit, void *arg) {
    Py_VISIT(method->layer);
    Py_VISIT(method->function);
    Py_VISIT(method->originals);
    Py_VISIT(method->bound);
    return 0;
}

static void method_dealloc(FastMethod *method) {
    PyObject_GC_UnTrack(method);
    Py_XDECREF(method->layer);
    Py_XDECREF(method->name);
    Py_XDECREF(method->function);
    Py_XDECREF(method->originals);
    Py_XDECREF(method->bound);
    Py_TYPE(method)->tp_free(method);
}

static PyObject *method_applies(FastMethod *method, void *unused) { return PyBool_FromLong(applies(method)); }

/* It is pickled and copied as a bound method is. */
static PyObject *method_reduce(FastMethod *method, PyObject *unused) {
    return Py_BuildValue("O(OO)", PyDict_GetItemString(PyEval_GetBuiltins(), "getattr"), method->layer, method->name);
}

static PyTypeObject FastMethodType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = FAST_METHOD,
    .tp_basicsize = sizeof(FastMethod),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(FastMethod, call),
    .tp_call = PyVectorcall_Call,
    .tp_new = method_new,
    .tp_traverse = (traverseproc)method_traverse,
    .tp_dealloc = (destructor)method_dealloc,
    .tp_methods = (PyMethodDef[]){{"__reduce__", (PyCFunction)method_reduce, METH_NOARGS, NULL}, {NULL}},
    .tp_members = (PyMemberDef[]){
        {"__self__", T_OBJECT, offsetof(FastMethod, layer), READONLY},
        {"__name__", T_OBJECT, offsetof(FastMethod, name), READONLY},
        {"function", T_OBJECT, offsetof(FastMethod, function), READONLY},
        {NULL},
    },
    /* `inspect.signature` follows `__wrapped__`. */
    .tp_getset = (PyGetSetDef[]){{"__wrapped__", (getter)class_method}, {"applies", (getter)method_applies}, {NULL}},
};

EXTENSION(TYPES(&FastMethodType), {NULL})
