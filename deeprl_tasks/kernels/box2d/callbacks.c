/* The walker's callbacks for Box2D. Through the binding, each one costs a call into Python.

   The wheel has no headers. So this file finds two public methods of b2World by name, and lays out the two
   interfaces that it implements as the Itanium C++ ABI does: an object begins with a pointer to its virtual
   methods, of which the first two are destructors. C cannot catch Box2D's exceptions, so whatever may throw one is
   called through the binding. */
#define IMPORTS_NUMPY
#include "../kernel.h"

#include <dlfcn.h>
#include <math.h>

enum { RAYS = 10 };

typedef struct {
    float x, y;
} Vector;

/* b2ContactListener. Ours passes on the beginnings and ends of contacts to `inner`, the env's own, and drops the
   two calls per contact and step that the env does not use. */
typedef struct Listener {
    const struct ListenerMethods {
        void *destructors[2];
        void (*begin_contact)(struct Listener *, void *contact);
        void (*end_contact)(struct Listener *, void *contact);
        void (*pre_solve)(struct Listener *, void *contact, const void *manifold);
        void (*post_solve)(struct Listener *, void *contact, const void *impulse);
    } *methods;
    struct Listener *inner;
} Listener;

/* b2RayCastCallback */
typedef struct Ray {
    const struct RayMethods {
        void *destructors[2];
        float (*report_fixture)(struct Ray *, char *fixture, const Vector *point, const Vector *normal, float fraction);
    } *methods;
    double end_x, end_y, fraction;
} Ray;

static void (*set_listener)(void *world, Listener *);
static void (*cast_ray)(void *world, Ray *, const Vector *start, const Vector *end);
/* Where a fixture has its b2Filter, which begins with the category bits. */
static long filter_offset;

static void begin_contact(Listener *self, void *contact) { self->inner->methods->begin_contact(self->inner, contact); }
static void end_contact(Listener *self, void *contact) { self->inner->methods->end_contact(self->inner, contact); }
static void ignore(Listener *self, void *contact, const void *details) {}

static float report_fixture(Ray *ray, char *fixture, const Vector *point, const Vector *normal, float fraction) {
    if (!(*(uint16_t *)(fixture + filter_offset) & 1)) return -1;
    *ray = (Ray){ray->methods, point->x, point->y, fraction};
    return fraction;
}

/* The C++ object behind one of the binding's. NULL after an error. */
static void *address_of(PyObject *object) {
    PyObject *number = PyObject_GetAttr(object, NAME(this));
    if (number) Py_SETREF(number, PyNumber_Long(number));
    void *address = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    return address;
}

/* link_library(path, filter_offset): whether the binding's library, which must be loaded, has the two methods */
static PyObject *link_library(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    const char *path = has_arguments(nargs, 2) ? PyBytes_AsString(args[0]) : NULL;
    if (path) filter_offset = PyLong_AsLong(args[1]);
    if (PyErr_Occurred()) return NULL;
    void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    if (!library) Py_RETURN_FALSE;
    set_listener = dlsym(library, "_ZN7b2World18SetContactListenerEP17b2ContactListener");
    cast_ray = dlsym(library, "_ZNK7b2World7RayCastEP17b2RayCastCallbackRK6b2Vec2S4_");
    /* A binding that hands out copies of the filter gives an offset far outside the fixture. */
    return PyBool_FromLong(set_listener && cast_ray && 0 < filter_offset && filter_offset < 80);
}

/* step(world, its listener, *the three arguments of world.Step) */
static PyObject *step(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    static const struct ListenerMethods methods = {{NULL}, begin_contact, end_contact, ignore, ignore};
    void *world = has_arguments(nargs, 5) ? address_of(args[0]) : NULL;
    Listener listener = {&methods, world ? address_of(args[1]) : NULL};
    if (!listener.inner) return NULL;
    set_listener(world, &listener);
    PyObject *result = PyObject_CallMethodObjArgs(args[0], NAME(Step), args[2], args[3], args[4], NULL);
    set_listener(world, listener.inner);
    return result;
}

/* Casts one of the lidar's rays, and leaves the attributes as its own callback does. Returns the fraction. */
static PyObject *cast(PyObject *world, void *address, PyObject *lidar, PyObject *position, Vector start, Ray ray) {
    Vector end = {ray.end_x, ray.end_y}, way = {end.x - start.x, end.y - start.y};
    int would_throw = !(way.x * way.x + way.y * way.y > 0);
    if (!would_throw) cast_ray(address, &ray, &start, &end);
    PyObject *fraction = PyFloat_FromDouble(ray.fraction), *point = Py_BuildValue("dd", ray.end_x, ray.end_y);
    if (!fraction || !point || PyObject_SetAttr(lidar, NAME(fraction), fraction) ||
        PyObject_SetAttr(lidar, NAME(p1), position) || PyObject_SetAttr(lidar, NAME(p2), point))
        Py_CLEAR(fraction);
    else if (would_throw) Py_XDECREF(PyObject_CallMethodObjArgs(world, NAME(RayCast), lidar, position, point, NULL));
    if (PyErr_Occurred()) Py_CLEAR(fraction);
    Py_XDECREF(point);
    return fraction;
}

/* measure(world, lidars, position, x, y, reach): the share of its length that each ray from (x, y) travels */
static PyObject *measure(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    static const struct RayMethods methods = {{NULL}, report_fixture};
    void *world = has_arguments(nargs, 6) ? address_of(args[0]) : NULL;
    if (!world) return NULL;
    double x = PyFloat_AsDouble(args[3]), y = PyFloat_AsDouble(args[4]), reach = PyFloat_AsDouble(args[5]);
    PyObject *fractions = PyErr_Occurred() ? NULL : PyList_New(RAYS);
    for (int place = 0; fractions && place < RAYS; place++) {
        volatile double angle = 1.5 * place / 10.0;  /* or the compiler could use a sine that is not Python's */
        Ray ray = {&methods, x + sin(angle) * reach, y - cos(angle) * reach, 1};
        PyObject *lidar = PySequence_GetItem(args[1], place);
        PyObject *fraction = lidar ? cast(args[0], world, lidar, args[2], (Vector){x, y}, ray) : NULL;
        Py_XDECREF(lidar);
        if (fraction) PyList_SET_ITEM(fractions, place, fraction);
        else Py_CLEAR(fractions);
    }
    return fractions;
}

KERNEL_MODULE(FUNCTION(link_library), FUNCTION(step), FUNCTION(measure))
