/* Acrobot. Its state is float32 after a reset and float64 after a step. */
#include "physics.h"

enum { ANGLE1, ANGLE2, SPEED1, SPEED2 };

static const double GRAVITY = 9.8;

typedef struct {
    Body body;
    double LINK_MASS_1, LINK_MASS_2, LINK_LENGTH_1, LINK_COM_POS_1, LINK_COM_POS_2, LINK_MOI, MAX_VEL_1, MAX_VEL_2;
    double dt, torque_noise_max, torques[3], inertia1, reach2, centre2_squared;
    bool is_nips;
} Acrobot;

_Static_assert(sizeof(Acrobot) <= sizeof(AnyBody), "AnyBody must have room for the largest physics");

static bool read_env(Body *body, PyObject *env) {
    Acrobot *self = (Acrobot *)body;
    PyObject *torques = attribute(env, NAME(AVAIL_TORQUE));
    bool is_usual = torques && as_numbers(torques, self->torques, 3);
    Py_XDECREF(torques);
    if (!(is_usual && read_state(body, env, 4) && READ(env, LINK_MASS_1) && READ(env, LINK_MASS_2) &&
          READ(env, LINK_LENGTH_1) && READ(env, LINK_COM_POS_1) && READ(env, LINK_COM_POS_2) && READ(env, LINK_MOI) &&
          READ(env, dt) && READ(env, torque_noise_max) && READ_POSITIVE(env, MAX_VEL_1) &&
          READ_POSITIVE(env, MAX_VEL_2)))
        return false;
    self->inertia1 = self->LINK_MASS_1 * squared(self->LINK_COM_POS_1);
    self->centre2_squared = squared(self->LINK_COM_POS_2);
    self->reach2 = squared(self->LINK_LENGTH_1) + self->centre2_squared;
    self->is_nips = has_text(env, NAME(book_or_nips), "nips");
    return self->torque_noise_max <= 0 || (body->generator = generator_of(env));
}

static bool write_env(const Body *body, PyObject *env) {
    return give(env, NAME(state), new_floats(body->state, 4, body->bits));
}

static void find_rates(const Acrobot *self, const double state[4], double torque, double rates[4]) {
    double mass2 = self->LINK_MASS_2, length1 = self->LINK_LENGTH_1, centre2 = self->LINK_COM_POS_2;
    double moment = self->LINK_MOI, coupling = mass2 * length1 * centre2;
    double weight1 = self->LINK_MASS_1 * self->LINK_COM_POS_1 + mass2 * length1;
    Direction bend = direction(state[ANGLE2]);

    double d1 = self->inertia1 + mass2 * (self->reach2 + 2 * length1 * centre2 * bend.cos) + moment + moment;
    double d2 = mass2 * (self->centre2_squared + length1 * centre2 * bend.cos) + moment;
    double phi2 = mass2 * centre2 * GRAVITY * cos(state[ANGLE1] + state[ANGLE2] - Py_MATH_PI / 2);
    double phi1 = -coupling * squared(state[SPEED2]) * bend.sin -
                  2 * coupling * state[SPEED2] * state[SPEED1] * bend.sin +
                  weight1 * GRAVITY * cos(state[ANGLE1] - Py_MATH_PI / 2) + phi2;
    double drive = torque + d2 / d1 * phi1;
    if (!self->is_nips) drive -= coupling * squared(state[SPEED1]) * bend.sin;

    rates[ANGLE1] = state[SPEED1];
    rates[ANGLE2] = state[SPEED2];
    rates[SPEED2] = (drive - phi2) / (mass2 * self->centre2_squared + moment - squared(d2) / d1);
    rates[SPEED1] = -(d2 * rates[SPEED2] + phi1) / d1;
}

/* Subtracts one turn at a time, as Gymnasium does: a remainder would round differently. Unlike Gymnasium's, this
   loop must end even if the angle has blown up, since Ctrl-C cannot stop compiled code. */
static double wrapped(double angle) {
    if (fabs(angle) > 1e9) return NAN;
    while (angle > Py_MATH_PI) angle -= 2 * Py_MATH_PI;
    while (angle < -Py_MATH_PI) angle += 2 * Py_MATH_PI;
    return angle;
}

static Outcome advance(Body *body, Number action) {
    const Acrobot *self = (Acrobot *)body;
    double *state = body->state, torque = self->torques[(int)action.value];
    if (self->torque_noise_max > 0) torque += uniform(body->generator, -self->torque_noise_max, self->torque_noise_max);

    /* One Runge-Kutta step of the fourth order. */
    double k[4][4], probe[4];
    find_rates(self, state, torque, k[0]);
    for (int stage = 1; stage < 4; stage++) {
        double time = stage < 3 ? self->dt / 2 : self->dt;
        for (int place = 0; place < 4; place++) probe[place] = state[place] + time * k[stage - 1][place];
        find_rates(self, probe, torque, k[stage]);
    }
    for (int place = 0; place < 4; place++)
        state[place] += self->dt / 6 * (k[0][place] + 2 * k[1][place] + 2 * k[2][place] + k[3][place]);

    state[ANGLE1] = wrapped(state[ANGLE1]);
    state[ANGLE2] = wrapped(state[ANGLE2]);
    state[SPEED1] = clipped(state[SPEED1], -self->MAX_VEL_1, self->MAX_VEL_1);
    state[SPEED2] = clipped(state[SPEED2], -self->MAX_VEL_2, self->MAX_VEL_2);
    body->bits = 64;
    bool swung_up = -cos(state[ANGLE1]) - cos(state[ANGLE2] + state[ANGLE1]) > 1;
    return (Outcome){swung_up ? 0 : -1, swung_up};
}

static void restart(Body *body, const double range[2]) {
    for (int place = 0; place < 4; place++) body->state[place] = (float)uniform(body->generator, range[0], range[1]);
    body->bits = 32;
}

/* numpy has a float32 sine and cosine of its own, which depend on the processor. */
static double from_numpy(const char *function, double angle) {
    PyObject *result = PyErr_Occurred() ? NULL : PyImport_ImportModule("numpy");
    if (result) Py_SETREF(result, PyObject_CallMethod(result, function, "N", new_scalar((Number){angle, 32})));
    double value = result ? PyFloat_AsDouble(result) : NAN;
    Py_XDECREF(result);
    return value;
}

static void observe(const Body *body, float *observation) {
    for (int link = 0; link < 2; link++) {
        double angle = body->state[ANGLE1 + link];
        Direction way = direction(angle);
        observation[2 * link] = body->bits == 32 ? from_numpy("cos", angle) : way.cos;
        observation[2 * link + 1] = body->bits == 32 ? from_numpy("sin", angle) : way.sin;
        observation[4 + link] = body->state[SPEED1 + link];
    }
}

const Physics ACROBOT = {
    "AcrobotEnv", .width = 6, .actions = 3, .read = read_env, write_env, advance, restart, observe,
};
