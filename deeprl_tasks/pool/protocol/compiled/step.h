/* What the files of the extension share. */
#include "../../../kernels/kernel.h"

/* The bytes in one row of a contiguous array. */
static inline npy_intp row_bytes(PyArrayObject *array) {
    npy_intp bytes = PyArray_ITEMSIZE(array);
    for (int axis = 1; axis < PyArray_NDIM(array); axis++) bytes *= PyArray_DIM(array, axis);
    return bytes;
}

/* The flags of `End` in tasks/engine.py. */
enum { TERMINATED = 1, TRUNCATED = 2, BEGAN = 16 };

extern PyTypeObject SlotType, LoopType;

/* `rows` as a new reference to an array of indices, each of which is checked to be below `count`. */
PyArrayObject *checked_rows(PyObject *rows, npy_intp count);
/* Returns the size of the packed value. That is 0 if it needs a pickle or more room, and after a Ctrl-C. */
Py_ssize_t pack_into(char *target, Py_ssize_t room, PyObject *value, PyObject *dump_member);

CFunction post_all, wait_for_slots, pack, unpack, take_packed, batch_infos;
