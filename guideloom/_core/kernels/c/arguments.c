#include "arguments.h"

int refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return -1;
}

int check_array(const Py_buffer *array, size_t count, size_t size) {
    size_t bytes = (size_t)array->len;
    if (bytes % size || bytes / size != count || (count && (uintptr_t)array->buf % size)) {
        return refuse("An array has the wrong size, or is not aligned.");
    }
    return 0;
}

/* Fill in a piece that is all zeros. Even after a failure, it must be released. */
static int hold_piece(Piece *piece, PyObject *memory, int64_t start, int64_t size) {
    if (!memory) {
        return -1;
    }
    piece->memory = Py_NewRef(memory);
    if (!PyTuple_Check(memory) || PyTuple_Size(memory) != 3) {
        return refuse("A memory must be a tuple of data, checksums and a function.");
    }
    PyObject *checksums = PyTuple_GetItem(memory, 1);
    if (PyObject_GetBuffer(PyTuple_GetItem(memory, 0), &piece->data, PyBUF_SIMPLE) < 0) {
        return -1;
    }
    if (start < 0 || size < 0 || start > piece->data.len - size) {
        return refuse("A piece lies outside its memory.");
    }
    piece->start = (size_t)start;
    piece->size = (size_t)size;
    if (checksums == Py_None) {
        return 0;
    }
    if (PyObject_GetBuffer(checksums, &piece->checksums, PyBUF_SIMPLE) < 0) {
        return -1;
    }
    if (!piece->checksums.obj || (size_t)piece->checksums.len != 4 * blocks_in((size_t)piece->data.len)) {
        return refuse("A memory must have one checksum for each block.");
    }
    return 0;
}

static int hold_pieces(Pieces *pieces, PyObject *memories, const Py_buffer *starts, const Py_buffer *sizes) {
    size_t count = (size_t)PyList_Size(memories);
    if (check_array(starts, count, 8) < 0 || check_array(sizes, count, 8) < 0) {
        return -1;
    }
    if (!(pieces->at = PyMem_Calloc(count, sizeof(Piece)))) {
        PyErr_NoMemory();
        return -1;
    }
    pieces->count = count;
    for (size_t number = 0; number < count; number++) {
        Piece *piece = &pieces->at[number];
        int64_t start = ((const int64_t *)starts->buf)[number], size = ((const int64_t *)sizes->buf)[number];
        if (hold_piece(piece, PyList_GetItem(memories, (Py_ssize_t)number), start, size) < 0) {
            return -1;
        }
        if (__builtin_add_overflow(pieces->size, piece->size, &pieces->size)) {
            return refuse("The pieces are too large.");
        }
    }
    return 0;
}

int to_pieces(PyObject *object, void *pieces) {
    if (!object) { /* A later argument was wrong. */
        release_pieces(pieces);
        return 0;
    }
    PyObject *memories;
    Py_buffer starts, sizes;
    if (!PyTuple_Check(object)) {
        refuse("Pieces must be a tuple of memories, starts and sizes.");
        return 0;
    }
    if (!PyArg_ParseTuple(object, "O!y*y*", &PyList_Type, &memories, &starts, &sizes)) {
        return 0;
    }
    *(Pieces *)pieces = (Pieces){0};
    int result = hold_pieces(pieces, memories, &starts, &sizes);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&sizes);
    if (result < 0) {
        release_pieces(pieces);
        return 0;
    }
    return Py_CLEANUP_SUPPORTED;
}

void release_pieces(Pieces *pieces) {
    for (size_t number = 0; number < pieces->count; number++) {
        PyBuffer_Release(&pieces->at[number].data);
        PyBuffer_Release(&pieces->at[number].checksums);
        Py_XDECREF(pieces->at[number].memory);
    }
    PyMem_Free(pieces->at);
}

int to_field(PyObject *object, void *field) {
    Py_ssize_t stride, offset, size;
    int kind;
    if (!PyTuple_Check(object)) {
        refuse("A field must be a tuple of a stride, an offset, a size and a kind.");
        return 0;
    }
    if (!PyArg_ParseTuple(object, "nnnC", &stride, &offset, &size, &kind)) {
        return 0;
    }
    if ((size != 1 && size != 2 && size != 4 && size != 8) || stride < size || offset < 0 || offset > stride - size) {
        refuse("A field must have 1, 2, 4 or 8 bytes, within its row.");
        return 0;
    }
    *(Field *)field = (Field){(size_t)stride, (size_t)offset, (size_t)size, kind};
    return 1;
}
