/* MountainCar and MountainCarContinuous. The state of both is a float64 array after a reset. After a step, the
   first has a tuple and the second a float32 array. */
#include "physics.h"

enum { POSITION, VELOCITY };

typedef struct {
    Body body;
    double min_position, max_position, max_speed, goal_position, goal_velocity;
    /* Of the car with three actions. At the wall, its velocity becomes the int 0. */
    double force, gravity;
    bool hit_wall;
    /* Of the continuous one. */
    double min_action, max_action, power;
} Car;

static void restart(Body *body, const double range[2]) {
    body->state[POSITION] = uniform(body->generator, range[0], range[1]);
    body->state[VELOCITY] = 0;
    body->bits = 64;
}

static void observe(const Body *body, float *observation) {
    for (int place = 0; place < 2; place++) observation[place] = body->state[place];
}

static bool write_env(const Body *body, PyObject *env) {
    if (body->bits != SEQUENCE) return give(env, NAME(state), new_floats(body->state, 2, body->bits));
    PyObject *position = new_scalar((Number){body->state[POSITION], 64});
    bool hit_wall = ((const Car *)body)->hit_wall;
    PyObject *velocity = hit_wall ? PyLong_FromLong(0) : new_scalar((Number){body->state[VELOCITY], 64});
    return give(env, NAME(state), Py_BuildValue("NN", position, velocity));
}

static bool read_discrete(Body *body, PyObject *env) {
    Car *self = (Car *)body;
    return read_state(body, env, 2) && body->bits != 32 && READ(env, min_position) && READ(env, max_position) &&
           READ_POSITIVE(env, max_speed) && READ(env, goal_position) && READ(env, goal_velocity) && READ(env, force) &&
           READ(env, gravity);
}

static Outcome advance_discrete(Body *body, Number action) {
    Car *self = (Car *)body;
    double position = body->state[POSITION], velocity = body->state[VELOCITY];
    velocity += (action.value - 1) * self->force + cos(3 * position) * -self->gravity;
    velocity = clipped(velocity, -self->max_speed, self->max_speed);
    position = clipped(position + velocity, self->min_position, self->max_position);
    self->hit_wall = position == self->min_position && velocity < 0;
    if (self->hit_wall) velocity = 0;

    body->state[POSITION] = position;
    body->state[VELOCITY] = velocity;
    body->bits = SEQUENCE;
    return (Outcome){-1, position >= self->goal_position && velocity >= self->goal_velocity};
}

static bool read_continuous(Body *body, PyObject *env) {
    Car *self = (Car *)body;
    return read_state(body, env, 2) && body->bits != SEQUENCE && READ_PYTHON(env, min_position) &&
           READ_PYTHON(env, max_position) && READ_POSITIVE(env, max_speed) && READ_PYTHON(env, goal_position) &&
           READ_PYTHON(env, goal_velocity) && READ_PYTHON(env, min_action) && READ_PYTHON(env, max_action) &&
           READ_PYTHON(env, power) && self->min_action <= self->max_action &&
           self->min_position <= self->max_position;
}

/* Positive, zero or negative, as `number` compares with a Python float. */
static double excess(Number number, double other) {
    return number.value - rounded(other, Py_MAX(number.bits, python(0).bits));
}

/* A clipped value is the bound itself, a Python float. */
static Number bounded(Number number, double low, double high) {
    return excess(number, low) < 0 ? python(low) : excess(number, high) > 0 ? python(high) : number;
}

static Outcome advance_continuous(Body *body, Number action) {
    const Car *self = (Car *)body;
    Number position = {body->state[POSITION], body->bits}, velocity = {body->state[VELOCITY], body->bits};
    Number force = bounded(action, self->min_action, self->max_action);
    double slope = 0.0025 * cos(times(python(3), position).value);
    Number acceleration = plus(times(force, python(self->power)), python(-slope));
    velocity = bounded(plus(velocity, acceleration), -self->max_speed, self->max_speed);
    position = bounded(plus(position, velocity), self->min_position, self->max_position);
    if (excess(position, self->min_position) == 0 && velocity.value < 0) velocity = python(0);

    body->state[POSITION] = rounded(position.value, 32);
    body->state[VELOCITY] = rounded(velocity.value, 32);
    body->bits = 32;
    bool arrived = excess(position, self->goal_position) >= 0 && excess(velocity, self->goal_velocity) >= 0;
    return (Outcome){(arrived ? 100 : 0) - squared(action.value) * 0.1, arrived};
}

const Physics MOUNTAIN_CAR = {
    "MountainCarEnv", .width = 2, .actions = 3, .read = read_discrete, write_env, advance_discrete, restart, observe,
};
const Physics CONTINUOUS_CAR = {
    "Continuous_MountainCarEnv", .width = 2, .gives_own_state = true,
    .read = read_continuous, write_env, advance_continuous, restart, observe,
};
