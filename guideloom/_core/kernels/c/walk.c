#include "walk.h"

#include <string.h>

enum { STEP = 4 * BLOCK, LONGEST_STEP = 5 * BLOCK, PAGES_AT_ONCE = 32 };

/* Find the bytes of its memory that a piece needs: whole blocks, if they are checked. */
INLINE size_t first_needed(const Piece *piece) {
    return piece->checksums.obj ? piece->start / BLOCK * BLOCK : piece->start;
}

INLINE size_t last_needed(const Piece *piece) {
    size_t end = piece->start + piece->size;
    return piece->checksums.obj ? smaller(blocks_in(end) * BLOCK, (size_t)piece->data.len) : end;
}

INLINE const uint8_t *checksum_at(const Piece *piece, size_t offset) {
    return (const uint8_t *)piece->checksums.buf + offset / BLOCK * 4;
}

/* Check the next few blocks. */
static void check_more(Walk *walk) {
    const Piece *piece = walk->piece;
    uint32_t found[LONGEST_STEP / BLOCK];
    size_t left = last_needed(piece) - walk->checked, size = left <= LONGEST_STEP ? left : STEP;
    block_checksums(found, (const uint8_t *)piece->data.buf + walk->checked, size);
    for (size_t block = 0; block < blocks_in(size) && !walk->is_damaged; block++) {
        walk->is_damaged = memcmp(&found[block], checksum_at(piece, walk->checked), 4) != 0;
        walk->checked += walk->is_damaged ? 0 : BLOCK;
    }
}

/* Finding a page takes several reads of main memory. The processor overlaps those if it is asked for many at once.
 * This must be inlined: GCC drops calls to a function that does nothing but prefetch. */
INLINE void prefetch_pages(const Piece *pieces, size_t count) {
    for (const Piece *piece = pieces; piece < pieces + count; piece++) {
        if (piece->size) {
            __builtin_prefetch(bytes_of(piece), 0, 2);
            __builtin_prefetch(bytes_of(piece) + piece->size - 1, 0, 2);
        }
        if (piece->checksums.obj) {
            __builtin_prefetch(checksum_at(piece, piece->start), 0, 2);
        }
    }
}

void visit(Walk *walk, size_t number) {
    const Piece *piece = walk->piece = &walk->pieces->at[number];
    walk->done = 0;
    walk->checked = piece->checksums.obj ? first_needed(piece) : SIZE_MAX;
    if (number % PAGES_AT_ONCE == 0) {
        prefetch_pages(piece, smaller(PAGES_AT_ONCE, walk->pieces->count - number));
    }
}

/* Find the bytes that the next step will be the first to touch. */
static Ahead ahead_of(const Walk *walk) {
    const Piece *piece = walk->piece;
    size_t start = piece->checksums.obj ? walk->checked : piece->start + walk->done;
    if (start >= last_needed(piece)) {
        if (++piece == walk->pieces->at + walk->pieces->count) {
            return (Ahead){0};
        }
        start = first_needed(piece);
    }
    return (Ahead){(const uint8_t *)piece->data.buf + start, smaller(last_needed(piece) - start, LONGEST_STEP)};
}

Rows next_rows(Walk *walk, size_t stride) {
    const Piece *piece = walk->piece;
    size_t left = piece->size - walk->done;
    if (left < stride) {
        return (Rows){0};
    }
    size_t size = left <= LONGEST_STEP ? left : STEP + stride - 1; /* A short rest joins the last step. */
    Rows rows = {.at = bytes_of(piece) + walk->done, .count = smaller(size, left) / stride};
    walk->done += rows.count * stride;
    while (walk->checked < piece->start + walk->done && !walk->is_damaged) {
        check_more(walk);
    }
    rows.ahead = ahead_of(walk);
    return walk->is_damaged ? (Rows){0} : rows;
}

PyObject *finish(Pieces *pieces, const Walk *walk) {
    if (walk->is_damaged) {
        PyObject *make_error = PyTuple_GetItem(walk->piece->memory, 2);
        PyObject *error = PyObject_CallFunction(make_error, "n", (Py_ssize_t)walk->checked);
        if (error) {
            PyErr_SetObject((PyObject *)Py_TYPE(error), error);
            Py_DECREF(error);
        }
    }
    release_pieces(pieces);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
