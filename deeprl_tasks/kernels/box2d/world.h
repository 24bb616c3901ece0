/* What the steps of the lander and the walker share. They do Gymnasium's operations in Gymnasium's order. */
#include "../numbers.h"

typedef struct {
    float x, y;
} Vector;

/* The parts of an env that a step works on. `hull` is the body whose contacts end the game. */
typedef struct {
    PyObject *env, *action, *constants, *world, *hull, *feet[2];
    /* What the class of the env's contact listener holds, unless it has been changed. */
    PyObject *listener_members;
} Scene;

/* Runs `step` with the arguments (constants, listener_members, env, action). The feet are among `env.legs`. */
PyObject *with_scene(PyObject *(*step)(Scene *), PyObject *const *args, Py_ssize_t nargs, PyObject *hull_name,
                     int left_foot, int right_foot);

/* The rest do nothing once an error is set, so a step need look for one only at its end. */

PyObject *get(PyObject *owner, PyObject *name);
double get_number(PyObject *owner, PyObject *name);
bool get_flag(PyObject *owner, PyObject *name);
Vector get_vector(PyObject *owner, PyObject *name);
/* Takes over the reference to `arguments`. */
PyObject *call(PyObject *owner, PyObject *name, PyObject *arguments);
void step_world(Scene *scene, double seconds);
/* Casts a ray as `lidar`'s own callback would, sets its attributes, and returns the share that it travelled. */
double cast(Scene *scene, PyObject *lidar, PyObject *position, Vector start, double end_x, double end_y);

CFunction step_lander, step_walker;
