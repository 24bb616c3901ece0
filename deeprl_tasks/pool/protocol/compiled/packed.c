/* Packing and unpacking plain values. `packed.py` describes the format. */
#include "step.h"

enum { DEEPEST = 8, PICKLE = 0x80, LONGEST_PACKED = 16384 };

typedef struct {
    char *next, *end;
    /* Gives the pickle of an enum's member, or None. */
    PyObject *dump_member;
} Writer;

/* These return 1 if they could write all, and 0 if not. They set no error. */

static int write_bytes(Writer *writer, const void *bytes, Py_ssize_t size) {
    if (size > writer->end - writer->next) return 0;
    memcpy(writer->next, bytes, size);
    writer->next += size;
    return 1;
}

static int write_tag(Writer *writer, char tag) { return write_bytes(writer, &tag, 1); }

static int write_count(Writer *writer, Py_ssize_t count) {
    return count <= UINT16_MAX && write_bytes(writer, &(uint16_t){count}, sizeof(uint16_t));
}

static int write_sized(Writer *writer, char tag, const char *bytes, Py_ssize_t size) {
    return write_tag(writer, tag) && write_count(writer, size) && write_bytes(writer, bytes, size);
}

static int write_dtype(Writer *writer, char tag, PyArray_Descr *dtype) {
    return write_bytes(writer, (char[]){tag, dtype->type_num, dtype->kind, PyDataType_ELSIZE(dtype)}, 4);
}

static int write_array(Writer *writer, PyArrayObject *array) {
    int written = write_dtype(writer, 'a', PyArray_DESCR(array)) && write_count(writer, PyArray_NDIM(array));
    for (int axis = 0; written && axis < PyArray_NDIM(array); axis++)
        written = write_count(writer, PyArray_DIM(array, axis));
    return written && write_bytes(writer, PyArray_DATA(array), PyArray_NBYTES(array));
}

static int write_scalar(Writer *writer, PyObject *scalar) {
    PyArray_Descr *dtype = PyArray_DescrFromScalar(scalar);
    npy_clongdouble number;
    int written = dtype && PyTypeNum_ISNUMBER(dtype->type_num) && Py_IS_TYPE(scalar, dtype->typeobj);
    if (written) PyArray_ScalarAsCtype(scalar, &number);
    written = written && write_dtype(writer, 'n', dtype) && write_bytes(writer, &number, PyDataType_ELSIZE(dtype));
    Py_XDECREF(dtype);
    return written;
}

static int write_member(Writer *writer, PyObject *value) {
    PyObject *pickle = PyObject_CallOneArg(writer->dump_member, value);
    int written = pickle && PyBytes_Check(pickle) &&
                  write_sized(writer, 'e', PyBytes_AS_STRING(pickle), PyBytes_GET_SIZE(pickle));
    Py_XDECREF(pickle);
    return written;
}

static int write_value(Writer *writer, PyObject *value, int depth) {
    if (PyFloat_CheckExact(value))
        return write_tag(writer, 'd') && write_bytes(writer, &(double){PyFloat_AS_DOUBLE(value)}, sizeof(double));
    if (value == Py_None || PyBool_Check(value))
        return write_tag(writer, value == Py_None ? 'N' : value == Py_True ? 'T' : 'F');
    if (PyLong_CheckExact(value)) {
        int overflow;
        int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow && write_tag(writer, 'q') && write_bytes(writer, &number, sizeof number);
    }
    if (PyUnicode_CheckExact(value)) {
        Py_ssize_t size;
        const char *text = PyUnicode_AsUTF8AndSize(value, &size);
        return text && write_sized(writer, 's', text, size);
    }
    if (PyArray_IsScalar(value, Generic)) return write_scalar(writer, value);
    if (is_plain_array(value)) return write_array(writer, ARRAY(value));
    if (PyDict_CheckExact(value)) {
        Py_ssize_t size = PyDict_GET_SIZE(value), place = 0;
        PyObject *key, *item;
        int written = depth < DEEPEST && write_tag(writer, '{') && write_count(writer, size);
        for (; written && PyDict_Next(value, &place, &key, &item); size--)
            written = write_value(writer, key, depth + 1) && write_value(writer, item, depth + 1);
        return written && !size;
    }
    if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
        Py_ssize_t size = Py_SIZE(value);
        char tag = PyList_Check(value) ? '[' : '(';
        int written = depth < DEEPEST && write_tag(writer, tag) && write_count(writer, size);
        for (Py_ssize_t place = 0; written && place < size; place++)
            written = Py_SIZE(value) == size && write_value(writer, PySequence_Fast_GET_ITEM(value, place), depth + 1);
        return written;
    }
    return write_member(writer, value);
}

Py_ssize_t pack_into(char *target, Py_ssize_t room, PyObject *value, PyObject *dump_member) {
    Writer writer = {target, target + room, dump_member};
    if (write_value(&writer, value, 0)) return writer.next - target;
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    return 0;
}

/* pack(dump_member, value) gives None if the value needs a pickle. */
PyObject *pack(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    char packed[LONGEST_PACKED];
    if (!has_arguments(nargs, 2)) return NULL;
    Py_ssize_t size = pack_into(packed, sizeof packed, args[1], args[0]);
    return size ? PyBytes_FromStringAndSize(packed, size) : PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

typedef struct {
    const char *next, *end;
    PyObject *load_member;
} Reader;

/* The next `size` bytes. A worker that was killed as it wrote may have left too few. */
static const char *read_bytes(Reader *reader, Py_ssize_t size) {
    if (size < 0 || size > reader->end - reader->next)
        return PyErr_SetString(PyExc_ValueError, "A packed value is cut short."), NULL;
    reader->next += size;
    return reader->next - size;
}

static int read_into(Reader *reader, void *target, Py_ssize_t size) {
    const char *bytes = read_bytes(reader, size);
    return bytes && memcpy(target, bytes, size);
}

static Py_ssize_t read_count(Reader *reader) {
    uint16_t count;
    return read_into(reader, &count, sizeof count) ? count : -1;
}

static PyArray_Descr *read_dtype(Reader *reader) {
    const char *fields = read_bytes(reader, 3);
    PyArray_Descr *dtype = fields ? PyArray_DescrFromType(PyTypeNum_ISNUMBER(fields[0]) ? fields[0] : NPY_BOOL) : NULL;
    if (!dtype || PyDataType_ELSIZE(dtype) == fields[2]) return dtype;
    Py_DECREF(dtype);
    PyObject *text = PyUnicode_FromFormat("%c%d", fields[1], fields[2]);
    int is_known = text && PyArray_DescrConverter(text, &dtype);
    Py_XDECREF(text);
    return is_known ? dtype : NULL;
}

static PyObject *read_scalar(Reader *reader) {
    PyArray_Descr *dtype = read_dtype(reader);
    npy_clongdouble number;
    int is_read = dtype && read_into(reader, &number, PyDataType_ELSIZE(dtype));
    PyObject *scalar = is_read ? PyArray_Scalar(&number, dtype, NULL) : NULL;
    Py_XDECREF(dtype);
    return scalar;
}

static PyObject *read_array(Reader *reader) {
    PyArray_Descr *dtype = read_dtype(reader);
    if (!dtype) return NULL;
    npy_intp shape[NPY_MAXDIMS], axes = read_count(reader);
    for (int axis = 0; axis < axes && axis < NPY_MAXDIMS; axis++) shape[axis] = read_count(reader);
    PyObject *array = PyErr_Occurred() ? NULL : PyArray_SimpleNew(axes, shape, dtype->type_num);
    if (array && !read_into(reader, PyArray_DATA(ARRAY(array)), PyArray_NBYTES(ARRAY(array)))) Py_CLEAR(array);
    Py_DECREF(dtype);
    return array;
}

static PyObject *read_value(Reader *reader);

static PyObject *read_dict(Reader *reader, Py_ssize_t count) {
    PyObject *dict = PyDict_New();
    for (; dict && count; count--) {
        PyObject *key = read_value(reader), *item = key ? read_value(reader) : NULL;
        if (!item || PyDict_SetItem(dict, key, item) < 0) Py_CLEAR(dict);
        Py_XDECREF(key);
        Py_XDECREF(item);
    }
    return dict;
}

static PyObject *read_items(Reader *reader, PyObject *sequence) {
    for (Py_ssize_t place = 0; sequence && place < Py_SIZE(sequence); place++)
        if (!(PySequence_Fast_ITEMS(sequence)[place] = read_value(reader))) Py_CLEAR(sequence);
    return sequence;
}

static PyObject *read_value(Reader *reader) {
    const char *tag = read_bytes(reader, 1), *bytes;
    double real;
    int64_t whole;
    if (!tag) return NULL;
    switch (*tag) {
        case 'N': Py_RETURN_NONE;
        case 'T': Py_RETURN_TRUE;
        case 'F': Py_RETURN_FALSE;
        case 'd': return read_into(reader, &real, sizeof real) ? PyFloat_FromDouble(real) : NULL;
        case 'q': return read_into(reader, &whole, sizeof whole) ? PyLong_FromLongLong(whole) : NULL;
        case 'n': return read_scalar(reader);
        case 'a': return read_array(reader);
    }
    Py_ssize_t count = read_count(reader);
    if (count < 0) return NULL;
    switch (*tag) {
        case '{': return read_dict(reader, count);
        case '[': return read_items(reader, PyList_New(count));
        case '(': return read_items(reader, PyTuple_New(count));
    }
    if (!(bytes = read_bytes(reader, count))) return NULL;
    if (*tag == 's') return PyUnicode_DecodeUTF8(bytes, count, NULL);
    return PyObject_CallFunction(reader->load_member, "y#", bytes, count);
}

/* unpack(load_member, load, data) */
PyObject *unpack(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    char *bytes;
    Py_ssize_t size;
    if (!has_arguments(nargs, 3) || PyBytes_AsStringAndSize(args[2], &bytes, &size) < 0) return NULL;
    if (!size) return PyDict_New();
    if ((unsigned char)bytes[0] == PICKLE) return PyObject_CallOneArg(args[1], args[2]);
    return read_value(&(Reader){bytes, bytes + size, args[0]});
}

/* take_packed(sizes, cells, long_values, rows) is `PackedColumn.take`. */
PyObject *take_packed(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arguments(nargs, 4)) return NULL;
    PyArrayObject *sizes = ARRAY(args[0]), *cells = ARRAY(args[1]), *indices = NULL;
    if (args[3] != Py_None && !(indices = checked_rows(args[3], PyArray_SIZE(sizes)))) return NULL;
    npy_intp count = PyArray_SIZE(indices ? indices : sizes), *rows = indices ? PyArray_DATA(indices) : NULL;
    const int32_t *size_of = PyArray_DATA(sizes);
    int32_t any = 0;
    for (npy_intp place = 0; place < count; place++) any |= size_of[rows ? rows[place] : place];
    PyObject *taken = any ? PyList_New(count) : Py_NewRef(Py_None);
    for (npy_intp place = 0; any && taken && place < count; place++) {
        npy_intp row = rows ? rows[place] : place;
        PyObject *value = size_of[row] < 0 ? PySequence_GetItem(args[2], row)
                                           : PyBytes_FromStringAndSize(PyArray_GETPTR1(cells, row), size_of[row]);
        if (value) PyList_SET_ITEM(taken, place, value);
        else Py_CLEAR(taken);
    }
    Py_XDECREF(indices);
    return taken;
}
