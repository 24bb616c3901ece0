/* LunarLander's step. */
#include "world.h"

typedef struct {
    double FPS, SCALE, VIEWPORT_W, VIEWPORT_H, LEG_DOWN, MAIN_ENGINE_Y_LOCATION, MAIN_ENGINE_POWER;
    double SIDE_ENGINE_AWAY, SIDE_ENGINE_HEIGHT, SIDE_ENGINE_POWER, helipad_y, wind_power, turbulence_power;
    bool is_continuous;
    /* The engines' throttles. The side engines' is negative for the left one. */
    double main, side;
} Lander;

static bool read_lander(Lander *self, const Scene *scene) {
    PyObject *env = scene->env, *module = scene->constants, *continuous = attribute(env, NAME(continuous));
    self->is_continuous = continuous == Py_True;
    bool is_discrete = continuous == Py_False;
    Py_XDECREF(continuous);
    long long choice = as_index(scene->action);
    double pushes[2] = {choice == 2, choice % 2 ? choice - 2 : 0};
    if (!(self->is_continuous ? as_floats(scene->action, pushes, 2) : is_discrete && is_choice(env, choice, 4)))
        return false;
    self->main = pushes[0] > 0 ? (fmin(pushes[0], 1) + 1) * 0.5 : 0;
    self->side = fabs(pushes[1]) > 0.5 ? clipped(pushes[1], -1, 1) : 0;
    return READ_POSITIVE(module, FPS) && READ_POSITIVE(module, SCALE) && READ_POSITIVE(module, VIEWPORT_W) &&
           READ_POSITIVE(module, VIEWPORT_H) && READ(module, LEG_DOWN) && READ(module, MAIN_ENGINE_Y_LOCATION) &&
           READ(module, MAIN_ENGINE_POWER) && READ(module, SIDE_ENGINE_AWAY) && READ(module, SIDE_ENGINE_HEIGHT) &&
           READ(module, SIDE_ENGINE_POWER) && READ(env, helipad_y) && READ(env, wind_power) &&
           READ(env, turbulence_power);
}

/* The wind at the env's index of this name, which then moves on. */
static double gust(PyObject *env, PyObject *name) {
    double time = get_number(env, name);
    PyObject *index = get(env, name), *one = PyLong_FromLong(1);
    if (index) give(env, name, PyNumber_InPlaceAdd(index, one));
    Py_XDECREF(index);
    Py_DECREF(one);
    return tanh(sin(0.02 * time) + sin(Py_MATH_PI * 0.01 * time));
}

static void push(PyObject *body, double x, double y, const double place[2]) {
    Py_XDECREF(call(body, NAME(ApplyLinearImpulse), Py_BuildValue("(dd)(dd)O", x, y, place[0], place[1], Py_True)));
}

/* Fires one engine, whose full impulse is (x, y). `mass` is that of the particle which shows it. */
static void fire(Lander *self, Scene *scene, double mass, const double place[2], double x, double y, double throttle) {
    PyObject *render_mode = get(scene->env, NAME(render_mode));
    if (render_mode && render_mode != Py_None) {
        PyObject *life = new_scalar((Number){throttle, self->is_continuous ? 64 : 0});
        PyObject *arguments = Py_BuildValue("dddN", mass, place[0], place[1], life);
        PyObject *particle = call(scene->env, NAME(_create_particle), arguments);
        push(particle, x * throttle, y * throttle, place);
        Py_XDECREF(particle);
    }
    Py_XDECREF(render_mode);
    push(scene->hull, -x * throttle, -y * throttle, place);
}

static void fire_engines(Lander *self, Scene *scene, bitgen_t *generator) {
    double along = (2 * generator->next_double(generator->state) - 1) / self->SCALE;
    double across = (2 * generator->next_double(generator->state) - 1) / self->SCALE;
    if (!self->main && !self->side) return;
    Vector at = get_vector(scene->hull, NAME(position));
    Direction tip = direction(get_number(scene->hull, NAME(angle)));
    if (self->main) {
        double reach = self->MAIN_ENGINE_Y_LOCATION / self->SCALE + 2 * along, power = self->MAIN_ENGINE_POWER;
        double dx = tip.sin * reach - tip.cos * across, dy = -tip.cos * reach - tip.sin * across;
        fire(self, scene, 3.5, (double[]){at.x + dx, at.y + dy}, dx * power, dy * power, self->main);
    }
    if (self->side) {
        double reach = 3 * across + copysign(1, self->side) * self->SIDE_ENGINE_AWAY / self->SCALE;
        double dx = tip.sin * along - tip.cos * reach, dy = -tip.cos * along - tip.sin * reach;
        double place[] = {at.x + dx - tip.sin * 17 / self->SCALE,
                          at.y + dy + tip.cos * self->SIDE_ENGINE_HEIGHT / self->SCALE};
        fire(self, scene, 0.7, place, dx * self->SIDE_ENGINE_POWER, dy * self->SIDE_ENGINE_POWER, fabs(self->side));
    }
}

static PyObject *step(Scene *scene) {
    PyObject *env = scene->env, *hull = scene->hull, *previous = attribute(env, NAME(prev_shaping));
    bool is_first = previous == Py_None, has_previous = previous && Py_IS_TYPE(previous, &PyDoubleArrType_Type);
    double previous_shaping = has_previous ? PyFloat_AS_DOUBLE(previous) : 0;
    Py_XDECREF(previous);
    Lander *self = &(Lander){0};
    bitgen_t *generator = read_lander(self, scene) ? generator_of(env) : NULL;
    /* Without a previous shaping, the reward's type depends on which engines fire. */
    if (!generator || !(has_previous || (is_first && !self->main && !self->side))) Py_RETURN_NOTIMPLEMENTED;

    if (get_flag(env, NAME(enable_wind)) && !get_flag(scene->feet[0], NAME(ground_contact)) &&
        !get_flag(scene->feet[1], NAME(ground_contact))) {
        double force = gust(env, NAME(wind_idx)) * self->wind_power;
        double torque = gust(env, NAME(torque_idx)) * self->turbulence_power;
        Py_XDECREF(call(hull, NAME(ApplyForceToCenter), Py_BuildValue("(dd)O", force, 0.0, Py_True)));
        Py_XDECREF(call(hull, NAME(ApplyTorque), Py_BuildValue("dO", torque, Py_True)));
    }
    fire_engines(self, scene, generator);
    step_world(scene, 1 / self->FPS);

    Vector at = get_vector(hull, NAME(position)), velocity = get_vector(hull, NAME(linearVelocity));
    double half_width = self->VIEWPORT_W / self->SCALE / 2, half_height = self->VIEWPORT_H / self->SCALE / 2;
    double state[] = {
        (at.x - half_width) / half_width,
        (at.y - (self->helipad_y + self->LEG_DOWN / self->SCALE)) / half_height,
        velocity.x * half_width / self->FPS,
        velocity.y * half_height / self->FPS,
        get_number(hull, NAME(angle)),
        20 * get_number(hull, NAME(angularVelocity)) / self->FPS,
        get_flag(scene->feet[0], NAME(ground_contact)),
        get_flag(scene->feet[1], NAME(ground_contact)),
    };
    double shaping = -100 * sqrt(state[0] * state[0] + state[1] * state[1]) -
                     100 * sqrt(state[2] * state[2] + state[3] * state[3]) - 100 * fabs(state[4]) + 10 * state[6] +
                     10 * state[7];
    give(env, NAME(prev_shaping), new_scalar((Number){shaping, 64}));
    Number reward = {0};
    if (has_previous) reward = (Number){shaping - previous_shaping - self->main * 0.3 - fabs(self->side) * 0.03, 64};
    int prize = !get_flag(hull, NAME(awake)) ? 100 : get_flag(env, NAME(game_over)) || fabs(state[0]) >= 1 ? -100 : 0;
    return new_result(new_floats(state, 8, 32), prize ? PyLong_FromLong(prize) : new_scalar(reward), prize);
}

PyObject *step_lander(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    return with_scene(step, args, nargs, NAME(lander), 0, 1);
}
