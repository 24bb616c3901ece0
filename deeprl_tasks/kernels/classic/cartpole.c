/* CartPole. */
#include "physics.h"

enum { X, X_DOT, THETA, THETA_DOT };

typedef struct {
    Body body;
    double gravity, masspole, total_mass, length, polemass_length, force_mag, tau, x_threshold, theta_threshold_radians;
    bool is_euler, penalises;
} CartPole;

static bool read_env(Body *body, PyObject *env) {
    CartPole *self = (CartPole *)body;
    PyObject *penalises = attribute(env, NAME(_sutton_barto_reward));
    PyObject *beyond = attribute(env, NAME(steps_beyond_terminated));
    bool is_usual = penalises && PyBool_Check(penalises) && (beyond == Py_None || as_index(beyond) == 0);
    self->penalises = penalises == Py_True;
    self->is_euler = has_text(env, NAME(kinematics_integrator), "euler");
    body->fallen = beyond != Py_None;
    Py_XDECREF(penalises);
    Py_XDECREF(beyond);
    return is_usual && read_state(body, env, 4) && body->bits != 32 && READ(env, gravity) && READ(env, masspole) &&
           READ(env, total_mass) && READ(env, length) && READ(env, polemass_length) && READ(env, force_mag) &&
           READ(env, tau) && READ(env, x_threshold) && READ(env, theta_threshold_radians);
}

static bool write_env(const Body *body, PyObject *env) {
    PyObject *beyond = body->fallen ? PyLong_FromLong(body->fallen - 1) : Py_NewRef(Py_None);
    give(env, NAME(steps_beyond_terminated), beyond);
    return give(env, NAME(state), new_floats(body->state, 4, 64));
}

static Outcome advance(Body *body, Number action) {
    const CartPole *self = (CartPole *)body;
    double *state = body->state, force = action.value == 1 ? self->force_mag : -self->force_mag;
    Direction pole = direction(state[THETA]);
    double swing = self->polemass_length * (state[THETA_DOT] * state[THETA_DOT]) * pole.sin;
    double push = (force + swing) / self->total_mass;
    double inertia = self->length * (4.0 / 3.0 - self->masspole * (pole.cos * pole.cos) / self->total_mass);
    double theta_acceleration = (self->gravity * pole.sin - pole.cos * push) / inertia;
    double x_acceleration = push - self->polemass_length * theta_acceleration * pole.cos / self->total_mass;

    double x_dot = state[X_DOT] + self->tau * x_acceleration;
    double theta_dot = state[THETA_DOT] + self->tau * theta_acceleration;
    state[X] += self->tau * (self->is_euler ? state[X_DOT] : x_dot);
    state[THETA] += self->tau * (self->is_euler ? state[THETA_DOT] : theta_dot);
    state[X_DOT] = x_dot;
    state[THETA_DOT] = theta_dot;

    if (!(fabs(state[X]) > self->x_threshold || fabs(state[THETA]) > self->theta_threshold_radians))
        return (Outcome){self->penalises ? 0 : 1, false};
    body->fallen++;
    return (Outcome){self->penalises ? -1 : body->fallen == 1 ? 1 : 0, true};
}

static void restart(Body *body, const double range[2]) {
    for (int place = 0; place < 4; place++) body->state[place] = uniform(body->generator, range[0], range[1]);
    body->fallen = 0;
}

static void observe(const Body *body, float *observation) {
    for (int place = 0; place < 4; place++) observation[place] = body->state[place];
}

const Physics CARTPOLE = {
    "CartPoleEnv", .width = 4, .actions = 2, .read = read_env, write_env, advance, restart, observe,
};
