/* Pendulum. */
#include "physics.h"

enum { THETA, THETA_DOT };

typedef struct {
    Body body;
    double g, m, l, dt, max_speed, max_torque, gravity_gain, torque_gain;
    /* The latest one, which `render` draws. It has no bits after a reset. */
    Number torque;
} Pendulum;

static bool read_env(Body *body, PyObject *env) {
    Pendulum *self = (Pendulum *)body;
    if (!(read_state(body, env, 2) && body->bits == 64 && READ(env, g) && READ(env, dt) && READ_PYTHON(env, m) &&
          READ_PYTHON(env, l) && READ_POSITIVE(env, max_speed) && READ_POSITIVE(env, max_torque)))
        return false;
    self->gravity_gain = 3 * self->g / (2 * self->l);
    self->torque_gain = 3.0 / (self->m * squared(self->l));
    return isfinite(self->torque_gain);  /* Python refuses to divide by zero */
}

static bool write_env(const Body *body, PyObject *env) {
    Number torque = ((const Pendulum *)body)->torque;
    return give(env, NAME(state), new_floats(body->state, 2, body->bits)) &&
           give(env, NAME(last_u), torque.bits ? new_scalar(torque) : Py_NewRef(Py_None));
}

static Outcome advance(Body *body, Number action) {
    Pendulum *self = (Pendulum *)body;
    double *state = body->state, limit = rounded(self->max_torque, action.bits);
    Number torque = self->torque = (Number){clipped(action.value, -limit, limit), action.bits};

    int bits = Py_MAX(torque.bits, python(0).bits);
    Number effort = {bits == 64 ? squared(torque.value) : rounded(powf(torque.value, hidden(2)), bits), bits};
    double angle = fmod(state[THETA] + Py_MATH_PI, 2 * Py_MATH_PI);
    angle = (angle < 0 ? angle + 2 * Py_MATH_PI : angle) - Py_MATH_PI;  /* Python's remainder is never negative */
    double cost = squared(angle) + 0.1 * squared(state[THETA_DOT]) + times(python(0.001), effort).value;

    double acceleration = self->gravity_gain * sin(state[THETA]) + times(python(self->torque_gain), torque).value;
    state[THETA_DOT] = clipped(state[THETA_DOT] + acceleration * self->dt, -self->max_speed, self->max_speed);
    state[THETA] += state[THETA_DOT] * self->dt;
    return (Outcome){-cost, false};
}

static void restart(Body *body, const double range[2]) {
    for (int place = 0; place < 2; place++) body->state[place] = uniform(body->generator, -range[place], range[place]);
    ((Pendulum *)body)->torque.bits = 0;
}

static void observe(const Body *body, float *observation) {
    Direction pole = direction(body->state[THETA]);
    observation[0] = pole.cos;
    observation[1] = pole.sin;
    observation[2] = body->state[THETA_DOT];
}

const Physics PENDULUM = {
    "PendulumEnv", .width = 3, .reward_bits = 64, .read = read_env, write_env, advance, restart, observe,
};
