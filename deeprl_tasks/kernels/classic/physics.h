/* Gymnasium's classic control equations, one `Physics` for each env. They give Gymnasium's results bit for bit,
   so the order of every operation matters. */
#include "../numbers.h"

/* A copy of one env. Each physics has a struct that begins with this, and goes on with the env's constants. */
typedef struct {
    double state[4];
    /* The precision of `env.state`, or `SEQUENCE` for a tuple or a list. */
    int bits;
    /* CartPole's steps with its pole down. After the first, it warns that the episode is over. */
    int fallen;
    /* Only resets and Acrobot's noise need it. */
    bitgen_t *generator;
} Body;

enum { SEQUENCE };

/* Room for the struct of any physics. */
typedef union {
    Body body;
    double room[24];
} AnyBody;

typedef struct {
    double reward;
    bool terminated;
} Outcome;

typedef struct {
    const char *env_class;
    /* The length of an observation, and the number of actions or 0 if they are continuous. */
    int width, actions;
    /* 64 if a reward is an np.float64. */
    int reward_bits;
    /* Whether a step returns `env.state` itself. */
    bool gives_own_state;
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

/* layer.c */
const Physics *physics_of(PyObject *env);
/* What `Generator.uniform` would draw. */
double uniform(bitgen_t *generator, double low, double high);
bool as_numbers(PyObject *sequence, double *numbers, int length);
bool read_state(Body *body, PyObject *env, int length);

/* batch.c */
CFunction new_batch, read_row, write_row, step_rows;
