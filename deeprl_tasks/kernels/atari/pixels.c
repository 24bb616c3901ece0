/* The loops over an image's pixels. Most rows of an Atari screen repeat the row above, and most of a screen stays as
 * it was a step ago, so each loop leaves out what it has already worked out.
 *
 * The images come from outside and are checked here. The tables and the work arrays are trusted.
 */
#define IMPORTS_NUMPY
#include "../kernel.h"

#define MAX_SIDE 256
#define MAX_ROW (3 * MAX_SIDE)
#define DATA(array) PyArray_DATA(ARRAY(array))
#define DIM(array, axis) PyArray_DIM(ARRAY(array), axis)
#define NDIM(array) PyArray_NDIM(ARRAY(array))

/* The places from `start` to `stop - 1`. */
typedef struct {
    int start, stop;
} Span;

/* What each new value is summed from. Both arrays are indexed by [tap, new value]. */
typedef struct {
    const int *sources;
    const float *weights;
    int count, size;
} Taps;

static int is_image(PyObject *array) {
    return is_plain_array(array) && PyArray_TYPE(ARRAY(array)) == NPY_UINT8 && PyArray_SIZE(ARRAY(array)) > 0 &&
           (NDIM(array) == 2 || (NDIM(array) == 3 && DIM(array, 2) == 3));
}

static int depth_of(PyObject *image) {
    return NDIM(image) == 3 ? 3 : 1;
}

static int repeats_above(const uint8_t *row, npy_intp y, npy_intp length) {
    return y > 0 && memcmp(row, row - length, length) == 0;
}

/* paint(screen, palette, out) writes the colour of each index. Returns False if `out` does not fit, or if a colour is
   unknown, which a 0 in its fourth byte says. */
static PyObject *paint(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 3)) return NULL;
    PyObject *screen = args[0], *palette = args[1], *out = args[2];
    if (!is_image(out) || !PyArray_ISWRITEABLE(ARRAY(out))) Py_RETURN_FALSE;
    npy_intp height = DIM(screen, 0), width = DIM(screen, 1), depth = depth_of(out);
    if (DIM(out, 0) != height || DIM(out, 1) != width) Py_RETURN_FALSE;
    const uint8_t (*colours)[4] = DATA(palette);
    const uint8_t *row = DATA(screen);
    uint8_t *painted = DATA(out), known = 1;
    for (npy_intp y = 0; y < height; y++, row += width, painted += width * depth) {
        if (repeats_above(row, y, width)) {
            memcpy(painted, painted - width * depth, width * depth);
            continue;
        }
        for (npy_intp x = 0; x < width; x++) {
            const uint8_t *colour = colours[row[x]];
            known &= colour[3];
            if (depth == 1)
                painted[x] = colour[0];
            else if (x < width - 1)
                memcpy(painted + 3 * x, colour, 4); /* one move; the next pixel overwrites the fourth byte */
            else
                memcpy(painted + 3 * x, colour, 3);
        }
    }
    return PyBool_FromLong(known);
}

/* to_grey(image) gives Gymnasium's grey of an RGB image, and None for anything else. */
static PyObject *to_grey(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 1)) return NULL;
    PyObject *image = args[0];
    if (!is_image(image) || depth_of(image) != 3) Py_RETURN_NONE;
    PyObject *out = PyArray_SimpleNew(2, PyArray_DIMS(ARRAY(image)), NPY_UINT8);
    if (out == NULL) return NULL;
    npy_intp height = DIM(image, 0), width = DIM(image, 1);
    const uint8_t *row = DATA(image);
    uint8_t *grey = DATA(out);
    for (npy_intp y = 0; y < height; y++, row += 3 * width, grey += width) {
        if (repeats_above(row, y, 3 * width))
            memcpy(grey, grey - width, width);
        else
            for (npy_intp x = 0; x < width; x++)
                grey[x] = (uint8_t)(row[3 * x] * 0.2125 + row[3 * x + 1] * 0.7154 + row[3 * x + 2] * 0.0721);
    }
    return out;
}

static Span joined(Span one, Span other) {
    return (Span){Py_MIN(one.start, other.start), Py_MAX(one.stop, other.stop)};
}

static const Span NOTHING = {INT_MAX, 0};

/* Copies `row` to `seen`. Returns a span that holds all bytes that this changed. */
static Span take_changes(const uint8_t *row, uint8_t *seen, int length) {
    if (memcmp(row, seen, length) == 0) return NOTHING;
    Span span = {0, length};
    while (span.stop - span.start > 8 && memcmp(row + span.start, seen + span.start, 8) == 0)
        span.start += 8;
    while (span.stop - span.start > 8 && memcmp(row + span.stop - 8, seen + span.stop - 8, 8) == 0)
        span.stop -= 8;
    memcpy(seen, row, length);
    return span;
}

static Taps taps_of(PyObject *sources, PyObject *weights) {
    return (Taps){DATA(sources), DATA(weights), (int)DIM(sources, 0), (int)DIM(sources, 1)};
}

static inline void sum_columns(const float *restrict values, Taps taps, int count, Span span, float *restrict sums) {
    for (int x = span.start; x < span.stop; x++) {
        float sum = values[taps.sources[x]] * taps.weights[x];
        for (int tap = 1; tap < count; tap++)
            sum += values[taps.sources[tap * taps.size + x]] * taps.weights[tap * taps.size + x];
        sums[x] = sum;
    }
}

static void sum_rows(const float *narrowed, const Span *changed, Taps taps, int length, uint8_t *restrict frame) {
    float sums[MAX_ROW];
    for (int y = 0; y < taps.size; y++, frame += length) {
        Span span = NOTHING;
        for (int tap = y; tap < taps.count * taps.size; tap += taps.size)
            span = joined(span, changed[taps.sources[tap]]);
        for (int x = span.start; x < span.stop; x++)
            sums[x] = 0;
        for (int tap = y; tap < taps.count * taps.size; tap += taps.size)
            for (int x = span.start; x < span.stop; x++)
                sums[x] += narrowed[taps.sources[tap] * length + x] * taps.weights[tap];
        /* Adding 2^23 rounds as rintf does, but in a way that compilers vectorise. The cast drops it again. */
        for (int x = span.start; x < span.stop; x++)
            frame[x] = (uint8_t)(int32_t)(sums[x] + 0x1p23f);
    }
}

/* shrink(image, other, *work) brings a Shrinker's frame up to date. Returns False if the image does not fit. */
static PyObject *shrink(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 10)) return NULL;
    PyObject *image = args[0], *table = args[2], *seen = args[7], *work = args[8], *frame = args[9];
    const uint8_t (*greys)[256] = table == Py_None ? NULL : DATA(table);
    if (!is_image(image) || DIM(image, 0) != DIM(seen, 1) || DIM(image, 1) != DIM(seen, 2) ||
        depth_of(image) != DIM(seen, 3))
        Py_RETURN_FALSE;
    Taps rows = taps_of(args[3], args[4]), columns = taps_of(args[5], args[6]);
    int height = (int)DIM(image, 0), width = (int)DIM(image, 1), depth = depth_of(image), length = width * depth;
    int new_width = (int)DIM(frame, 1), new_depth = depth_of(frame);
    const uint8_t *row = DATA(image), *other_row = greys ? DATA(args[1]) : row;
    uint8_t *seen_row = DATA(seen);
    float values[MAX_ROW], *narrowed = DATA(work);
    Span changed[MAX_SIDE];

    for (int y = 0; y < height; y++, row += length, other_row += length, seen_row += length, narrowed += columns.size) {
        Span bytes = changed[y] = take_changes(row, seen_row, length);
        if (greys)
            bytes = joined(bytes, take_changes(other_row, seen_row + height * length, length));
        if (bytes.stop == 0) continue;
        Span pixels = depth == 1 ? bytes : (Span){bytes.start / 3, (bytes.stop + 2) / 3};
        int left = pixels.start * new_width / width, right = (pixels.stop * new_width - 1) / width;
        Span span = changed[y] = (Span){left * new_depth, (right + 1) * new_depth};
        if (repeats_above(row, y, length) && (!greys || repeats_above(other_row, y, length))) {
            memcpy(narrowed, narrowed - columns.size, columns.size * sizeof(float));
            continue;
        }
        int first = columns.sources[span.start];
        int last = columns.sources[(columns.count - 1) * columns.size + span.stop - 1];
        if (greys)
            for (int x = first; x <= last; x++)
                values[x] = greys[row[x]][other_row[x]];
        else if (depth == new_depth)
            for (int x = first; x <= last; x++)
                values[x] = row[x];
        else /* OpenCV's grey, in its fixed point */
            for (int x = first; x <= last; x++)
                values[x] = (9798 * row[3 * x] + 19235 * row[3 * x + 1] + 3735 * row[3 * x + 2] + (1 << 14)) >> 15;
        if (columns.count == 3) /* as from 160 pixels to 84; with a constant, the compiler unrolls the sum */
            sum_columns(values, columns, 3, span, narrowed);
        else
            sum_columns(values, columns, columns.count, span, narrowed);
    }
    sum_rows(DATA(work), changed, rows, columns.size, DATA(frame));
    Py_RETURN_TRUE;
}

EXTENSION(NULL, FUNCTION(paint), FUNCTION(to_grey), FUNCTION(shrink))
