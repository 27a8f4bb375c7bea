/* Python bindings: check each buffer's size, then work without the GIL. _core.pyi documents them. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "core.h"

static const char LEVEL[] = "cattctl.Level";

static PyObject *raise_error(const Error *error) {
    PyObject *kinds[] = {[BAD_DATA] = PyExc_ValueError, [BAD_DISK] = PyExc_OSError, [NO_MEMORY] = PyExc_MemoryError};
    PyErr_SetString(kinds[error->fault], error->message);
    return NULL;
}

static bool side_fits(int side, Error *error) {
    return (1 <= side && side <= MAX_SPAN) || fail(error, BAD_DATA, "a square must be 1 to %d pixels wide", MAX_SPAN);
}

static bool holds_squares(const Py_buffer *buffer, size_t count, int side, Error *error) {
    if (!side_fits(side, error))
        return false;
    size_t each = (size_t)side * side * 3;
    return (buffer->len % each == 0 && buffer->len / each == count) ||
           fail(error, BAD_DATA, "the buffer does not hold %zu RGB squares of %d pixels", count, side);
}

static void close_capsule(PyObject *capsule) { level_close(PyCapsule_GetPointer(capsule, LEVEL)); }

static PyObject *py_open_level(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int fd, ycbcr, cached_tiles;
    long long width, height;
    Codec codec = {0};
    Py_buffer tables, extents;
    if (!PyArg_ParseTuple(arguments, "i(LL)(ii)py*y*i|i", &fd, &width, &height, &codec.width, &codec.height, &ycbcr,
                          &tables, &extents, &cached_tiles, &codec.strip_scale))
        return NULL;
    codec.ycbcr = ycbcr;
    codec.tables = tables.buf;
    codec.tables_size = tables.len;
    Error error;
    Level *level = level_open(fd, &(Layout){width, height, codec, extents.buf, extents.len}, cached_tiles, &error);
    PyBuffer_Release(&tables);
    PyBuffer_Release(&extents);
    if (!level)
        return raise_error(&error);
    PyObject *capsule = PyCapsule_New(level, LEVEL, close_capsule);
    if (!capsule)
        level_close(level);
    return capsule;
}

static PyObject *py_read(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    Py_buffer origins, batch;
    int span, size;
    if (!PyArg_ParseTuple(arguments, "Oy*iiw*", &capsule, &origins, &span, &size, &batch))
        return NULL;
    Error error;
    Level *level = PyCapsule_GetPointer(capsule, LEVEL);
    size_t count = origins.len / (2 * sizeof(int64_t));
    bool good = level && side_fits(span, &error) && holds_squares(&batch, count, size, &error);
    if (good) {
        Py_BEGIN_ALLOW_THREADS
        good = level_read(level, origins.buf, count, span, size, batch.buf, &error);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&origins);
    PyBuffer_Release(&batch);
    return good ? Py_NewRef(Py_None) : level ? raise_error(&error) : NULL;
}

static PyObject *py_decodes(PyObject *Py_UNUSED(module), PyObject *capsule) {
    Level *level = PyCapsule_GetPointer(capsule, LEVEL);
    return level ? PyLong_FromUnsignedLongLong(level_decodes(level)) : NULL;
}

static PyObject *py_resample(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer source, target;
    int span, size;
    if (!PyArg_ParseTuple(arguments, "y*iiw*", &source, &span, &size, &target))
        return NULL;
    Error error;
    Resampler *resampler = NULL;
    bool good = holds_squares(&source, 1, span, &error) && holds_squares(&target, 1, size, &error) &&
                ((resampler = resampler_new(span, size)) || fail(&error, NO_MEMORY, "no memory to resample a tile"));
    if (good) {
        Py_BEGIN_ALLOW_THREADS
        resample(resampler, source.buf, target.buf);
        Py_END_ALLOW_THREADS
    }
    resampler_free(resampler);
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    return good ? Py_NewRef(Py_None) : raise_error(&error);
}

static PyMethodDef methods[] = {
    {"open_level", py_open_level, METH_VARARGS, NULL},
    {"read", py_read, METH_VARARGS, NULL},
    {"decodes", py_decodes, METH_O, NULL},
    {"resample", py_resample, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_core", .m_methods = methods};

/* With the wrong libjpeg every tile would pass for damaged, so the core counts as missing instead. */
PyMODINIT_FUNC PyInit__core(void) {
    Error error;
    if (!check_libjpeg(&error))
        return PyErr_Format(PyExc_ImportError, "%s", error.message);
    return PyModuleDef_Init(&definition);
}
