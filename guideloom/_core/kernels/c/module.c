/* The functions that _compiled.py calls. Each checks its arguments, and then works without the GIL.
 *
 * Another thread could change an array meanwhile, so a number that decides a bound is read once, and checked then.
 */

#include "walk.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

PyObject *next_tokens(PyObject *module, PyObject *arguments);

static PyObject *checksums(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Pieces pieces;
    Py_buffer out;
    if (!PyArg_ParseTuple(arguments, "O&w*", to_pieces, &pieces, &out)) {
        return NULL;
    }
    size_t blocks = 0;
    for (size_t number = 0; number < pieces.count; number++) {
        blocks += blocks_in(pieces.at[number].size);
    }
    if (check_array(&out, blocks, 4) == 0) {
        Py_BEGIN_ALLOW_THREADS
        uint32_t *next = out.buf;
        for (size_t number = 0; number < pieces.count; number++) {
            block_checksums(next, bytes_of(&pieces.at[number]), pieces.at[number].size);
            next += blocks_in(pieces.at[number].size);
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&out);
    return finish(&pieces, &(Walk){0});
}

/* Without `out`, this only checks. */
static PyObject *gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Pieces pieces;
    Py_buffer out = {0};
    if (!PyArg_ParseTuple(arguments, "O&|w*", to_pieces, &pieces, &out)) {
        return NULL;
    }
    Walk walk = {.pieces = &pieces};
    if (!out.obj || check_array(&out, pieces.size, 1) == 0) {
        Py_BEGIN_ALLOW_THREADS
        for (size_t number = 0, done = 0; number < pieces.count && !walk.is_damaged; number++) {
            visit(&walk, number);
            for (Rows bytes; (bytes = next_rows(&walk, 1)).count; done += bytes.count) {
                prefetch(bytes.ahead, 0);
                if (out.obj) {
                    memmove((uint8_t *)out.buf + done, bytes.at, bytes.count);
                }
            }
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&out);
    return finish(&pieces, &walk);
}

static PyObject *gather_widened(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Pieces pieces;
    Field field;
    Py_buffer out;
    if (!PyArg_ParseTuple(arguments, "O&O&w*", to_pieces, &pieces, to_field, &field, &out)) {
        return NULL;
    }
    Walk walk = {.pieces = &pieces};
    if (check_array(&out, pieces.size / field.stride, 8) == 0) {
        Py_BEGIN_ALLOW_THREADS
        for (size_t number = 0, done = 0; number < pieces.count && !walk.is_damaged; number++) {
            visit(&walk, number);
            for (Rows rows; (rows = next_rows(&walk, field.stride)).count; done += rows.count) {
                widen((int64_t *)out.buf + done, &rows, field);
            }
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&out);
    return finish(&pieces, &walk);
}

INLINE size_t scan(int64_t *out, const void *ids, size_t size, size_t count, const uint8_t *flags, size_t last) {
    size_t found = 0;
#pragma GCC unroll 8
    for (size_t place = 0; place < count; place++) {
        size_t id = size == 2 ? ((const uint16_t *)ids)[place] : ((const uint32_t *)ids)[place];
        if (__builtin_expect(flags[id & last], 0)) {
            out[found++] = (int64_t)place;
        }
    }
    return found;
}

/* Write the places of the flagged ids, which have 2 or 4 bytes each. Returns how many there are. */
static PyObject *flagged(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer ids, flags, out;
    int is_wide;
    if (!PyArg_ParseTuple(arguments, "y*py*w*", &ids, &is_wide, &flags, &out)) {
        return NULL;
    }
    size_t size = is_wide ? 4 : 2, count = (size_t)ids.len / size, last = (size_t)flags.len - 1, found = 0;
    if (!flags.len) {
        refuse("There must be at least one flag.");
    } else if (check_array(&ids, count, size) == 0 && check_array(&out, count, 8) == 0) {
        Py_BEGIN_ALLOW_THREADS
        found = is_wide ? scan(out.buf, ids.buf, 4, count, flags.buf, last)
                        : scan(out.buf, ids.buf, 2, count, flags.buf, last);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&ids);
    PyBuffer_Release(&flags);
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : PyLong_FromSize_t(found);
}

/* Read ranges, end to end, until one fails or is short. Returns how many were read. */
static PyObject *read_ranges(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer ranges, out;
    if (!PyArg_ParseTuple(arguments, "y*w*", &ranges, &out)) {
        return NULL;
    }
    size_t count = (size_t)ranges.len / 24, number = 0;
    if (check_array(&ranges, 3 * count, 8) == 0) {
        Py_BEGIN_ALLOW_THREADS
        for (size_t done = 0; number < count; number++) {
            const volatile int64_t *range = (const int64_t *)ranges.buf + 3 * number;
            int64_t descriptor = range[0], start = range[1], size = range[2];
            if (size < 0 || (uint64_t)size > (size_t)out.len - done ||
                pread((int)descriptor, (uint8_t *)out.buf + done, (size_t)size, (off_t)start) != size) {
                break;
            }
            done += (size_t)size;
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&ranges);
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : PyLong_FromSize_t(number);
}

static PyObject *advise_ranges(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer ranges;
    if (!PyArg_ParseTuple(arguments, "y*", &ranges)) {
        return NULL;
    }
    size_t count = (size_t)ranges.len / 24;
    if (check_array(&ranges, 3 * count, 8) == 0) {
#ifdef POSIX_FADV_WILLNEED
        Py_BEGIN_ALLOW_THREADS
        for (size_t number = 0; number < count; number++) {
            const int64_t *range = (const int64_t *)ranges.buf + 3 * number;
            posix_fadvise((int)range[0], (off_t)range[1], (off_t)range[2], POSIX_FADV_WILLNEED);
        }
        Py_END_ALLOW_THREADS
#endif
    }
    PyBuffer_Release(&ranges);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"checksums", checksums, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"gather_widened", gather_widened, METH_VARARGS, NULL},
    {"next_tokens", next_tokens, METH_VARARGS, NULL},
    {"flagged", flagged, METH_VARARGS, NULL},
    {"read_ranges", read_ranges, METH_VARARGS, NULL},
    {"advise_ranges", advise_ranges, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "guideloom._core.kernels._native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "VECTORS", choose_vectors()) < 0 ||
                   PyModule_AddStringConstant(module, "CHECKSUMS", choose_checksums()) < 0)) {
        Py_CLEAR(module);
    }
    return module;
}
