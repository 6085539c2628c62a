/* From Python's objects to memory that the loops may use. Every bound is checked here, with the GIL held.
 *
 * A function that fails returns -1 or NULL, with an exception set.
 */

#ifndef GUIDELOOM_ARGUMENTS_H
#define GUIDELOOM_ARGUMENTS_H

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "kernels.h"

/* A range of a `Memory`. It holds the buffers, so that no other thread can free or resize them. */
typedef struct {
    PyObject *memory;
    Py_buffer data, checksums; /* `checksums.obj` is NULL if there are none. */
    size_t start, size;
} Piece;

typedef struct {
    Piece *at;
    size_t count;
    size_t size; /* Of them all, in bytes. */
} Pieces;

INLINE const uint8_t *bytes_of(const Piece *piece) { return (const uint8_t *)piece->data.buf + piece->start; }

/* Raise a ValueError. */
int refuse(const char *message);

/* Check that a buffer is an aligned array of `count` numbers of `size` bytes. */
int check_array(const Py_buffer *array, size_t count, size_t size);

/* Converters for "O&" in PyArg_ParseTuple, which return 0 on failure. After success, call `release_pieces`. */
int to_pieces(PyObject *object, void *pieces);
int to_field(PyObject *object, void *field);

void release_pieces(Pieces *pieces);

#endif
