/* Steps a world and casts rays, with callbacks in C. Through the binding, each one costs a call into Python.

   The wheel has no headers. So two public methods of b2World are found by name, and this file lays out the two
   interfaces that it implements as the Itanium C++ ABI does: an object begins with a pointer to its virtual
   methods, of which the first two are destructors. C cannot catch Box2D's exceptions, so whatever may throw one is
   called through the binding. So is everything, if the methods are not found, as on Windows. */
#define IMPORTS_NUMPY
#include "world.h"

/* b2ContactListener */
typedef struct Listener {
    const struct ListenerMethods {
        void *destructors[2];
        void (*begin_contact)(struct Listener *, char *contact);
        void (*end_contact)(struct Listener *, char *contact);
        void (*pre_solve)(struct Listener *, char *contact, const void *manifold);
        void (*post_solve)(struct Listener *, char *contact, const void *impulse);
    } *methods;
    Scene *scene;
} Listener;

/* b2RayCastCallback */
typedef struct Ray {
    const struct RayMethods {
        void *destructors[2];
        float (*report_fixture)(struct Ray *, char *fixture, const Vector *point, const Vector *normal, float fraction);
    } *methods;
    double end_x, end_y, fraction;
} Ray;

static void (*set_listener)(void *world, void *listener);
static void (*cast_ray)(void *world, Ray *, const Vector *start, const Vector *end);
/* Where a contact has its two fixtures, and a fixture its body and its category bits. */
static long a_offset, b_offset, body_offset, category_offset;

PyObject *get(PyObject *owner, PyObject *name) { return PyErr_Occurred() ? NULL : PyObject_GetAttr(owner, name); }

double get_number(PyObject *owner, PyObject *name) {
    PyObject *value = get(owner, name);
    double number = value ? PyFloat_AsDouble(value) : 0;
    Py_XDECREF(value);
    return number;
}

bool get_flag(PyObject *owner, PyObject *name) {
    PyObject *value = get(owner, name);
    bool flag = value && PyObject_IsTrue(value) > 0;
    Py_XDECREF(value);
    return flag;
}

Vector get_vector(PyObject *owner, PyObject *name) {
    PyObject *value = get(owner, name);
    Vector vector = {get_number(value, NAME(x)), get_number(value, NAME(y))};
    Py_XDECREF(value);
    return vector;
}

PyObject *call(PyObject *owner, PyObject *name, PyObject *arguments) {
    PyObject *result = get(owner, name);
    if (result) Py_SETREF(result, PyObject_Call(result, arguments, NULL));
    Py_XDECREF(arguments);
    return result;
}

/* The C++ object behind one of the binding's. */
static void *address_of(PyObject *object) {
    PyObject *number = get(object, NAME(this));
    if (number) Py_SETREF(number, PyNumber_Long(number));
    void *address = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    return address;
}

static bool touches(char *contact, PyObject *body) {
    void *address = address_of(body);
    char *a = *(char **)(contact + a_offset), *b = *(char **)(contact + b_offset);
    return *(void **)(a + body_offset) == address || *(void **)(b + body_offset) == address;
}

static void mark_feet(Scene *scene, char *contact, PyObject *flag) {
    for (int side = 0; side < 2; side++)
        if (touches(contact, scene->feet[side])) give(scene->feet[side], NAME(ground_contact), Py_NewRef(flag));
}

static void begin_contact(Listener *self, char *contact) {
    if (touches(contact, self->scene->hull)) give(self->scene->env, NAME(game_over), Py_NewRef(Py_True));
    mark_feet(self->scene, contact, Py_True);
}

static void end_contact(Listener *self, char *contact) { mark_feet(self->scene, contact, Py_False); }
static void ignore(Listener *self, char *contact, const void *details) {}

/* Whether `listener` is the env's own, with nothing replaced. It then has only `this` and `env`. */
static bool is_own_listener(Scene *scene, PyObject *listener) {
    PyObject *members = Py_TYPE(listener)->tp_dict, *attributes = attribute(listener, NAME(__dict__));
    bool is_own = members && attributes && PyObject_RichCompareBool(members, scene->listener_members, Py_EQ) > 0 &&
                  PyDict_Size(attributes) == 2 && PyDict_GetItem(attributes, NAME(env)) == scene->env;
    Py_XDECREF(attributes);
    return is_own;
}

void step_world(Scene *scene, double seconds) {
    static const struct ListenerMethods methods = {{NULL}, begin_contact, end_contact, ignore, ignore};
    Listener ours = {&methods, scene};
    PyObject *listener = get(scene->world, NAME(contactListener));
    void *world = address_of(scene->world);
    void *theirs = set_listener && world && is_own_listener(scene, listener) ? address_of(listener) : NULL;
    if (theirs) set_listener(world, &ours);
    Py_XDECREF(call(scene->world, NAME(Step), Py_BuildValue("dii", seconds, 180, 60)));
    if (theirs) set_listener(world, theirs);
    Py_XDECREF(listener);
}

static float report_fixture(Ray *ray, char *fixture, const Vector *point, const Vector *normal, float fraction) {
    if (!(*(uint16_t *)(fixture + category_offset) & 1)) return -1;
    *ray = (Ray){ray->methods, point->x, point->y, fraction};
    return fraction;
}

/* Each reset defines the lidar's class anew, so its callback is known by the name of its code. */
static bool is_own_lidar(PyObject *lidar) {
    PyObject *method = get(lidar, NAME(ReportFixture));
    PyObject *function = method && PyMethod_Check(method) ? PyMethod_GET_FUNCTION(method) : NULL;
    bool is_own = function && PyFunction_Check(function) && PyMethod_GET_SELF(method) == lidar &&
                  has_text(PyFunction_GET_CODE(function), NAME(co_qualname),
                           "BipedalWalker.reset.<locals>.LidarCallback.ReportFixture");
    Py_XDECREF(method);
    return is_own;
}

double cast(Scene *scene, PyObject *lidar, PyObject *position, Vector start, double end_x, double end_y) {
    static const struct RayMethods methods = {{NULL}, report_fixture};
    Ray ray = {&methods, end_x, end_y, 1};
    Vector end = {end_x, end_y}, way = {end.x - start.x, end.y - start.y};
    bool has_length = way.x * way.x + way.y * way.y > 0;  /* or Box2D throws */
    void *world = cast_ray && has_length && is_own_lidar(lidar) ? address_of(scene->world) : NULL;
    if (world) cast_ray(world, &ray, &start, &end);
    give(lidar, NAME(fraction), PyFloat_FromDouble(ray.fraction));
    give(lidar, NAME(p1), Py_XNewRef(position));
    give(lidar, NAME(p2), Py_BuildValue("dd", ray.end_x, ray.end_y));
    if (world || PyErr_Occurred()) return ray.fraction;
    Py_XDECREF(call(scene->world, NAME(RayCast), Py_BuildValue("OO(dd)", lidar, position, end_x, end_y)));
    return get_number(lidar, NAME(fraction));
}

PyObject *with_scene(PyObject *(*step)(Scene *), PyObject *const *args, Py_ssize_t nargs, PyObject *hull_name,
                     int left_foot, int right_foot) {
    if (!has_arguments(nargs, 4)) return NULL;
    PyObject *env = args[2], *legs = attribute(env, NAME(legs));
    Scene scene = {env, args[3], args[0], attribute(env, NAME(world)), attribute(env, hull_name), {NULL}, args[1]};
    if (legs && PyList_CheckExact(legs) && PyList_GET_SIZE(legs) > right_foot) {
        scene.feet[0] = Py_NewRef(PyList_GET_ITEM(legs, left_foot));
        scene.feet[1] = Py_NewRef(PyList_GET_ITEM(legs, right_foot));
    }
    bool is_usual = scene.world && scene.hull && scene.hull != Py_None && scene.feet[0] && !has_window(env);
    PyObject *result = is_usual ? step(&scene) : Py_NewRef(Py_NotImplemented);
    PyObject *held[] = {legs, scene.world, scene.hull, scene.feet[0], scene.feet[1]};
    for (size_t place = 0; place < Py_ARRAY_LENGTH(held); place++) Py_XDECREF(held[place]);
    return result;
}

/* link_library((the addresses of the two methods, *offsets)) */
static PyObject *link_library(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    unsigned long long setter, caster;
    if (!has_arguments(nargs, 1) ||
        !PyArg_ParseTuple(args[0], "KKllll", &setter, &caster, &a_offset, &b_offset, &body_offset, &category_offset))
        return NULL;
    set_listener = (void (*)(void *, void *))(uintptr_t)setter;
    cast_ray = (void (*)(void *, Ray *, const Vector *, const Vector *))(uintptr_t)caster;
    Py_RETURN_NONE;
}

EXTENSION(NULL, FUNCTION(link_library), FUNCTION(step_lander), FUNCTION(step_walker))
