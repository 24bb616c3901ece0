/* Gymnasium's classic control equations, one `Physics` for each env. They give Gymnasium's results bit for bit,
   so the order of every operation matters. */
#include "../kernel.h"

#include <math.h>
#include <numpy/random/bitgen.h>
#include <stdbool.h>

/* A copy of one env. Each physics has a struct that begins with this, and goes on with the env's constants. */
typedef struct {
    double state[4];
    /* The precision of `env.state`, or `SEQUENCE` for a tuple or a list. */
    int bits;
    /* CartPole's steps with its pole down. After the first, it warns that the episode is over. */
    int fallen;
    /* The env's own generator. Only resets and Acrobot's noise need it. */
    bitgen_t *generator;
} Body;

enum { SEQUENCE };

/* Room for the struct of any physics. */
typedef union {
    Body body;
    double room[24];
} AnyBody;

/* An env computes in the precision of the caller's action and of its own state, so a value carries its bits. */
typedef struct {
    double value;
    int bits;
} Number;

typedef struct {
    double reward;
    bool terminated;
} Outcome;

typedef struct {
    const char *env_class;
    /* The length of an observation, and the number of actions or 0 if they are continuous. */
    int width, actions;
    /* Whether a reward is an np.float64, and whether a step returns `env.state` itself. */
    bool gives_numpy_reward, gives_own_state;
    /* False, without an error, if the env has a value that these equations would not treat as its own do. */
    bool (*read)(Body *, PyObject *env);
    /* Puts into the env all that steps and resets change. False after an error. */
    bool (*write)(const Body *, PyObject *env);
    Outcome (*advance)(Body *, Number action);
    /* Starts an episode. The two numbers are the env's reset options, such as `low` and `high`. */
    void (*restart)(Body *, const double range[2]);
    /* Right after `restart`, this may set an error. */
    void (*observe)(const Body *, float *observation);
} Physics;

extern const Physics ACROBOT, CARTPOLE, CONTINUOUS_CAR, MOUNTAIN_CAR, PENDULUM;

/* attributes.c. What reads gives false or NULL, without an error, for all but the usual. */

PyObject *attribute(PyObject *owner, PyObject *name);
bool has_text(PyObject *env, PyObject *name, const char *text);
long as_index(PyObject *object);
bool as_numbers(PyObject *sequence, double *numbers, int length);
bool read_number(PyObject *env, PyObject *name, double *number, bool may_be_numpy);
bool read_state(Body *body, PyObject *env, int length);
bool read_generator(Body *body, PyObject *env);
PyObject *new_scalar(Number number);
PyObject *new_state(const Body *body, int length);
bool give(PyObject *env, PyObject *name, PyObject *value);

/* Copy one of the env's numbers into the field of `self` that has the same name. Unlike a Python float, an
   np.float64 widens a float32 that it meets, so some numbers must be Python's. */
#define READ(name) read_number(env, NAME(name), &self->name, true)
#define READ_PYTHON(name) read_number(env, NAME(name), &self->name, false)
/* For a bound that the env also negates. In Python, the int 0 has no sign. */
#define READ_POSITIVE(name) (READ_PYTHON(name) && self->name > 0)

static inline bool is_vector(PyObject *object, npy_intp length) {
    return is_plain_array(object) && PyArray_NDIM(ARRAY(object)) == 1 && PyArray_DIM(ARRAY(object), 0) == length;
}

/* What `Generator.uniform` would draw. */
static inline double uniform(Body *body, double low, double high) {
    return low + (high - low) * body->generator->next_double(body->generator->state);
}

/* As `np.clip`: NaN passes. */
static inline double clipped(double value, double low, double high) {
    value = value < low ? low : value;
    return value > high ? high : value;
}

/* Hides a value from the compiler, which would turn `pow(x, 2)` into `x * x`, and a sine and a cosine into one
   `sincos`. Both differ from Python's results in the last bit now and then. */
static inline double hidden(double value) {
    volatile double copy = value;
    return copy;
}

static inline double squared(double value) { return pow(value, hidden(2)); }
static inline double sine(double angle) { return sin(hidden(angle)); }

/* numpy's scalar arithmetic in any precision. Rounding a float64 sum or product once more gives exactly the
   narrower one, since float64 has over twice as many digits. */

/* In numpy 2 this is 0, as a Python number takes the precision of the other operand. In numpy 1 it is 64. */
extern int python_bits;

static inline Number python(double value) { return (Number){value, python_bits}; }

static inline double rounded(double value, int bits) {
    if (bits != 16) return bits == 32 ? (float)value : value;
    if (fabs(value) >= 65520) return copysign(INFINITY, value);
    char half[2];
    PyFloat_Pack2(value, half, PY_LITTLE_ENDIAN);
    return PyFloat_Unpack2(half, PY_LITTLE_ENDIAN);
}

static inline Number plus(Number a, Number b) {
    int bits = Py_MAX(a.bits, b.bits);
    return (Number){rounded(rounded(a.value, bits) + rounded(b.value, bits), bits), bits};
}

static inline Number times(Number a, Number b) {
    int bits = Py_MAX(a.bits, b.bits);
    return (Number){rounded(rounded(a.value, bits) * rounded(b.value, bits), bits), bits};
}

/* layer.c and batch.c */

const Physics *physics_of(PyObject *env);
bool has_window(PyObject *env);
typedef PyObject *Function(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
Function new_batch, read_row, write_row, step_rows;
