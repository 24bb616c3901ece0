/* Box2D's callbacks in C++. Through the binding, each one costs a call into Python.

   The wheel has no headers, so this file declares the two public interfaces that it implements, and finds
   three public methods of b2World by name. It reads no field of any Box2D object. */
#include <Python.h>
#include <dlfcn.h>

namespace {

struct Vector {
    float x, y;
};

/* b2RayCastCallback. `solid` maps a fixture's address to whether it stops rays. */
struct Ray {
    virtual ~Ray() {}
    virtual float ReportFixture(void *fixture, const Vector &, const Vector &, float reached) {
        PyObject *address = PyLong_FromVoidPtr(fixture), *stops = address ? PyDict_GetItem(solid, address) : nullptr;
        Py_XDECREF(address);
        if (stops == Py_True) return fraction = reached;
        if (stops == Py_False) return -1;
        met_unknown = true;
        return 0;
    }
    PyObject *solid = nullptr;
    float fraction = 1;
    bool met_unknown = false;
};

/* b2ContactListener. It passes on the beginnings and ends of contacts, and drops the two calls per contact
   and step that the envs do not use. */
struct Listener {
    virtual ~Listener() {}
    virtual void BeginContact(void *contact);
    virtual void EndContact(void *contact);
    virtual void PreSolve(void *, const void *) {}
    virtual void PostSolve(void *, const void *) {}
    void *inner = nullptr;
};

void (*world_step)(void *, float, int, int);
void (*world_set_listener)(void *, void *);
void (*world_cast)(void *, Ray *, const Vector &, const Vector &);

}  // namespace

/* The binding's listener. It is outside the namespace, or the compiler could assume that it has no subclass. */
struct b2ContactListener {
    virtual ~b2ContactListener() = 0;
    virtual void BeginContact(void *contact) = 0;
    virtual void EndContact(void *contact) = 0;
};

namespace {

void Listener::BeginContact(void *contact) { static_cast<b2ContactListener *>(inner)->BeginContact(contact); }
void Listener::EndContact(void *contact) { static_cast<b2ContactListener *>(inner)->EndContact(contact); }

/* The binding sets a Python error before it throws. */
PyObject *failed() { return PyErr_Occurred() ? nullptr : PyErr_Format(PyExc_RuntimeError, "Box2D failed."); }

int as_address(PyObject *number, void *address) {
    return (*static_cast<void **>(address) = PyLong_AsVoidPtr(number)) || failed();
}

template <typename Function>
bool find(void *library, const char *name, Function &function) {
    return (function = reinterpret_cast<Function>(dlsym(library, name)));
}

/* link(path): whether the binding's library, which must be loaded, has the three methods. */
PyObject *link_library(PyObject *, PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "y", &path)) return nullptr;
    void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    return PyBool_FromLong(
        library && find(library, "_ZN7b2World4StepEfii", world_step) &&
        find(library, "_ZN7b2World18SetContactListenerEP17b2ContactListener", world_set_listener) &&
        find(library, "_ZNK7b2World7RayCastEP17b2RayCastCallbackRK6b2Vec2S4_", world_cast));
}

/* step(world, usual_listener, listener, seconds, velocity_iterations, position_iterations) */
PyObject *step(PyObject *, PyObject *args) {
    void *world, *usual;
    Listener listener;
    float seconds;
    int velocities, positions;
    if (!PyArg_ParseTuple(args, "O&O&O&fii", as_address, &world, as_address, &usual, as_address, &listener.inner,
                          &seconds, &velocities, &positions))
        return nullptr;
    bool threw = false;
    world_set_listener(world, &listener);
    try {
        world_step(world, seconds, velocities, positions);
    } catch (...) {
        threw = true;
    }
    world_set_listener(world, usual);
    return threw || PyErr_Occurred() ? failed() : Py_NewRef(Py_None);
}

/* cast(world, solid, x, y, rays): how far each ray (dx, dy) gets, or None if it met an unknown fixture. */
PyObject *cast(PyObject *, PyObject *args) {
    void *world;
    PyObject *solid, *rays;
    double x, y;
    if (!PyArg_ParseTuple(args, "O&O!ddO!", as_address, &world, &PyDict_Type, &solid, &x, &y, &PyTuple_Type, &rays))
        return nullptr;
    PyObject *fractions = PyList_New(PyTuple_GET_SIZE(rays));
    for (Py_ssize_t place = 0; fractions && place < PyTuple_GET_SIZE(rays); place++) {
        PyObject *fraction = nullptr;
        double dx, dy;
        Ray ray;
        ray.solid = solid;
        try {
            if (PyArg_ParseTuple(PyTuple_GET_ITEM(rays, place), "dd", &dx, &dy)) {
                world_cast(world, &ray, Vector{float(x), float(y)}, Vector{float(x + dx), float(y + dy)});
                fraction = ray.met_unknown ? Py_NewRef(Py_None) : PyFloat_FromDouble(ray.fraction);
            }
        } catch (...) {
            failed();
        }
        PyList_SET_ITEM(fractions, place, fraction);
        if (PyErr_Occurred()) Py_CLEAR(fractions);
    }
    return fractions;
}

PyMethodDef methods[] = {
    {"link", link_library, METH_VARARGS, nullptr},
    {"step", step, METH_VARARGS, nullptr},
    {"cast", cast, METH_VARARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_callbacks", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__callbacks() { return PyModule_Create(&module); }
