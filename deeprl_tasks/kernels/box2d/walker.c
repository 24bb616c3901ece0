/* BipedalWalker's step. */
#include "world.h"

enum { JOINTS = 4, RAYS = 10 };

typedef struct {
    double FPS, SCALE, VIEWPORT_W, VIEWPORT_H, MOTORS_TORQUE, SPEED_HIP, SPEED_KNEE, LIDAR_RANGE;
    double TERRAIN_LENGTH, TERRAIN_GRASS, TERRAIN_STEP, prev_shaping;
} Walker;

static bool read_walker(Walker *self, PyObject *env, PyObject *module) {
    return READ_POSITIVE(module, FPS) && READ_POSITIVE(module, SCALE) && READ_POSITIVE(module, SPEED_HIP) &&
           READ_POSITIVE(module, SPEED_KNEE) && READ_PYTHON(module, VIEWPORT_W) && READ(module, VIEWPORT_H) &&
           READ_PYTHON(module, MOTORS_TORQUE) && READ_PYTHON(module, LIDAR_RANGE) && READ(module, TERRAIN_LENGTH) &&
           READ(module, TERRAIN_GRASS) && READ(module, TERRAIN_STEP) && READ_PYTHON(env, prev_shaping);
}

static PyObject *advance(Walker *self, Scene *scene, const double *pushes, int bits, PyObject *joints, PyObject *rays) {
    PyObject *env = scene->env, *hull = scene->hull;
    /* The action's precision carries over to the torques and the reward. */
    Number efforts[JOINTS];
    double speeds[] = {self->SPEED_HIP, self->SPEED_KNEE};
    for (int place = 0; place < JOINTS; place++) {
        PyObject *joint = PyTuple_GET_ITEM(joints, place);
        Number sign = {(pushes[place] > 0) - (pushes[place] < 0), bits};
        efforts[place] = (Number){fmin(fabs(pushes[place]), 1), bits};
        give(joint, NAME(motorSpeed), PyFloat_FromDouble(times(python(speeds[place % 2]), sign).value));
        give(joint, NAME(maxMotorTorque), PyFloat_FromDouble(times(python(self->MOTORS_TORQUE), efforts[place]).value));
    }
    step_world(scene, 1 / self->FPS);

    Vector at = get_vector(hull, NAME(position)), velocity = get_vector(hull, NAME(linearVelocity));
    double state[24] = {
        get_number(hull, NAME(angle)),
        2 * get_number(hull, NAME(angularVelocity)) / self->FPS,
        0.3 * velocity.x * (self->VIEWPORT_W / self->SCALE) / self->FPS,
        0.3 * velocity.y * (self->VIEWPORT_H / self->SCALE) / self->FPS,
    };
    double *next = state + 4;
    for (int place = 0; place < JOINTS; place++) {
        PyObject *joint = PyTuple_GET_ITEM(joints, place);
        bool is_knee = place % 2;
        double angle = get_number(joint, NAME(angle));
        *next++ = is_knee ? angle + 1 : angle;
        *next++ = get_number(joint, NAME(speed)) / speeds[is_knee];
        if (is_knee) *next++ = get_flag(scene->feet[place / 2], NAME(ground_contact));
    }
    PyObject *position = get(hull, NAME(position));
    for (int place = 0; place < RAYS; place++) {
        Direction way = direction(1.5 * place / 10);
        double reach = self->LIDAR_RANGE;
        PyObject *lidar = PyTuple_GET_ITEM(rays, place);
        *next++ = cast(scene, lidar, position, at, at.x + way.sin * reach, at.y - way.cos * reach);
    }
    Py_XDECREF(position);

    double shaping = 130.0 * at.x / self->SCALE - 5 * fabs(state[0]);
    give(env, NAME(scroll), PyFloat_FromDouble(at.x - self->VIEWPORT_W / self->SCALE / 5));
    give(env, NAME(prev_shaping), PyFloat_FromDouble(shaping));
    Number reward = python(shaping - self->prev_shaping);
    for (int place = 0; place < JOINTS; place++)
        reward = plus(reward, times(python(-0.00035 * self->MOTORS_TORQUE), efforts[place]));
    bool has_lost = get_flag(env, NAME(game_over)) || at.x < 0;
    bool has_won = at.x > (self->TERRAIN_LENGTH - self->TERRAIN_GRASS) * self->TERRAIN_STEP;
    if (PyErr_Occurred()) return NULL;
    PyObject *observation = new_floats(state, Py_ARRAY_LENGTH(state), 32);
    return new_result(observation, has_lost ? PyLong_FromLong(-100) : new_scalar(reward), has_lost || has_won);
}

/* A copy of the env's list of this name, if that has `length` items. A callback could change the list itself. */
static PyObject *items_of(PyObject *env, PyObject *name, int length) {
    PyObject *list = attribute(env, name);
    PyObject *items = list && PyList_CheckExact(list) && PyList_GET_SIZE(list) == length ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(list);
    return items;
}

static PyObject *step(Scene *scene) {
    Walker self;
    double pushes[JOINTS];
    int bits = as_floats(scene->action, pushes, JOINTS);
    if (!bits || !read_walker(&self, scene->env, scene->constants)) Py_RETURN_NOTIMPLEMENTED;
    PyObject *joints = items_of(scene->env, NAME(joints), JOINTS), *rays = items_of(scene->env, NAME(lidar), RAYS);
    PyObject *result = joints && rays ? advance(&self, scene, pushes, bits, joints, rays)
                                      : Py_NewRef(Py_NotImplemented);
    Py_XDECREF(joints);
    Py_XDECREF(rays);
    return result;
}

PyObject *step_walker(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    return with_scene(step, args, nargs, NAME(hull), 1, 3);
}
