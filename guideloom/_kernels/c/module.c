/* The functions that _compiled.py calls. Each checks its arguments, and then works without the GIL.
 *
 * Another thread could change an array meanwhile, so a number that decides a bound is read once, and checked then.
 */

#include "arguments.h"

#include <string.h>
#include <unistd.h>

enum { CHECKED_AT_ONCE = 32, PIECES_AHEAD = 4, PREFETCHED = 8 * BLOCK };

/* The first block that did not match its checksum. `piece` is NULL while there is none. */
typedef struct {
    const Piece *piece;
    size_t offset;
} Mismatch;

INLINE size_t smaller(size_t one, size_t other) { return one < other ? one : other; }

INLINE size_t blocks_in(size_t size) { return (size + BLOCK - 1) / BLOCK; }

INLINE const uint8_t *bytes_of(const Piece *piece) { return (const uint8_t *)piece->data.buf + piece->start; }

/* Find the bytes of a memory that reading a piece touches: whole blocks, if they are checked. */
INLINE void touched(const Piece *piece, size_t *start, size_t *end) {
    *start = piece->start;
    *end = piece->start + piece->size;
    if (piece->checksums.obj && piece->size) {
        *start -= *start % BLOCK;
        *end = smaller(blocks_in(*end) * BLOCK, (size_t)piece->data.len);
    }
}

/* Shuffled pieces miss every cache, so ask early for the pages of later ones, and for the bytes of the next. */
INLINE void prefetch_after(const Pieces *pieces, size_t number) {
    if (number + PIECES_AHEAD < pieces->count) {
        const Piece *later = &pieces->at[number + PIECES_AHEAD];
        __builtin_prefetch(bytes_of(later));
        if (later->checksums.obj) {
            __builtin_prefetch((const uint8_t *)later->checksums.buf + later->start / BLOCK * 4);
        }
    }
    if (number + 1 < pieces->count) {
        const Piece *next = &pieces->at[number + 1];
        size_t start, end;
        touched(next, &start, &end);
        for (end = smaller(end, start + PREFETCHED); start < end; start += CACHE_LINE) {
            __builtin_prefetch((const uint8_t *)next->data.buf + start, 0, 2);
        }
    }
}

/* Check a piece just before its use, so that its bytes come from main memory once. Returns whether it is sound. */
static int check_piece(const Pieces *pieces, size_t number, Mismatch *mismatch) {
    const Piece *piece = &pieces->at[number];
    prefetch_after(pieces, number);
    if (!piece->checksums.obj) {
        return 1;
    }
    size_t start, end;
    for (touched(piece, &start, &end); start < end; start += CHECKED_AT_ONCE * BLOCK) {
        uint32_t found[CHECKED_AT_ONCE];
        size_t size = smaller(end - start, CHECKED_AT_ONCE * BLOCK);
        const uint8_t *stored = (const uint8_t *)piece->checksums.buf + start / BLOCK * 4;
        block_checksums(found, (const uint8_t *)piece->data.buf + start, size);
        for (size_t block = 0; block < blocks_in(size); block++) {
            if (memcmp(&found[block], stored + 4 * block, 4)) {
                *mismatch = (Mismatch){piece, start + block * BLOCK};
                return 0;
            }
        }
    }
    return 1;
}

/* End a call: raise the memory's own error for a mismatch, let go of the pieces, and return None or NULL. */
static PyObject *finish(Pieces *pieces, Mismatch mismatch) {
    if (mismatch.piece) {
        PyObject *make_error = PyTuple_GetItem(mismatch.piece->memory, 2);
        PyObject *error = PyObject_CallFunction(make_error, "n", (Py_ssize_t)mismatch.offset);
        if (error) {
            PyErr_SetObject((PyObject *)Py_TYPE(error), error);
            Py_DECREF(error);
        }
    }
    release_pieces(pieces);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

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
    return finish(&pieces, (Mismatch){0});
}

/* Without `out`, this only checks. */
static PyObject *gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Pieces pieces;
    Py_buffer out = {0};
    Mismatch mismatch = {0};
    if (!PyArg_ParseTuple(arguments, "O&|w*", to_pieces, &pieces, &out)) {
        return NULL;
    }
    if (!out.obj || check_array(&out, pieces.size, 1) == 0) {
        Py_BEGIN_ALLOW_THREADS
        size_t done = 0;
        for (size_t number = 0; number < pieces.count && check_piece(&pieces, number, &mismatch); number++) {
            const Piece *piece = &pieces.at[number];
            if (out.obj && piece->size) {
                memmove((uint8_t *)out.buf + done, bytes_of(piece), piece->size);
                done += piece->size;
            }
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&out);
    return finish(&pieces, mismatch);
}

static PyObject *widen_array(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer rows, out;
    Field field;
    if (!PyArg_ParseTuple(arguments, "y*O&w*", &rows, to_field, &field, &out)) {
        return NULL;
    }
    size_t count = (size_t)rows.len / field.stride;
    if (check_array(&out, count, 8) == 0 && count) {
        Py_BEGIN_ALLOW_THREADS
        widen(out.buf, rows.buf, count, field);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&rows);
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* One sample of a next-token batch: pieces `first` to `last`, and how they hold its tokens. */
typedef struct {
    size_t first, last;
    Field tokens, mask; /* The mask's size is 0 if there is none. */
    long long pad_id;
} Sample;

static int parse_layout(Sample *sample, PyObject *layout) {
    PyObject *mask;
    if (!PyTuple_Check(layout)) {
        return refuse("A layout must be a tuple of two fields and a pad id.");
    }
    sample->mask = (Field){0};
    if (!PyArg_ParseTuple(layout, "O&OL", to_field, &sample->tokens, &mask, &sample->pad_id)) {
        return -1;
    }
    if (mask != Py_None && !to_field(mask, &sample->mask)) {
        return -1;
    }
    return mask == Py_None || sample->mask.stride == sample->tokens.stride ? 0 : refuse("Fields must share a stride.");
}

static int parse_samples(Sample *samples, PyObject *layouts, const int64_t *counts, const Pieces *pieces, size_t width) {
    Sample sample = {0};
    PyObject *parsed = NULL;
    for (Py_ssize_t number = 0; number < PyTuple_Size(layouts); number++) {
        PyObject *layout = PyTuple_GetItem(layouts, number);
        if (layout != parsed && parse_layout(&sample, parsed = layout) < 0) {
            return -1;
        }
        uint64_t count = (uint64_t)counts[number];
        if (count > pieces->count - sample.last) {
            return refuse("The samples have more pieces than were given.");
        }
        sample.first = sample.last;
        sample.last += (size_t)count;
        for (size_t piece = sample.first, room = width; piece < sample.last; piece++) {
            size_t size = pieces->at[piece].size;
            if (size % sample.tokens.stride || size / sample.tokens.stride > room) {
                return refuse("A sample's pieces must be whole rows, and fit its width.");
            }
            room -= size / sample.tokens.stride;
        }
        samples[number] = sample;
    }
    return sample.last == pieces->count ? 0 : refuse("The samples have fewer pieces than were given.");
}

/* The arrays of a batch, from the sample that is being made on. */
typedef struct {
    size_t length, shift; /* A sample is made of `length + shift` tokens. */
    int64_t *inputs, *labels, *positions;
    const int64_t *segments; /* The lengths of the parts of documents that fill the samples. */
    size_t segments_left;
} Batch;

static int put_tokens(Batch *batch, const Sample *sample, const Pieces *pieces, Mismatch *mismatch) {
    size_t column = 0, stride = sample->tokens.stride, length = batch->length, shift = batch->shift;
    for (size_t number = sample->first; number < sample->last; number++) {
        if (!check_piece(pieces, number, mismatch)) {
            return 0;
        }
        const uint8_t *rows = bytes_of(&pieces->at[number]);
        size_t count = pieces->at[number].size / stride, skipped = column ? 0 : shift;
        if (!count) {
            continue;
        }
        int64_t *labels = batch->labels + (column + skipped - shift);
        widen(batch->inputs + column, rows, smaller(count, length - column), sample->tokens);
        if (count > skipped) {
            widen(labels, rows + skipped * stride, count - skipped, sample->tokens);
            if (sample->mask.size) {
                apply_mask(labels, rows + skipped * stride, count - skipped, sample->mask);
            }
        }
        column += count;
    }
    for (size_t place = column; place < length; place++) {
        batch->inputs[place] = sample->pad_id;
    }
    for (size_t place = column ? column - shift : 0; place < length; place++) {
        batch->labels[place] = IGNORED;
    }
    return 1;
}

/* Returns whether the next segments fill the sample exactly. */
static int put_documents(Batch *batch) {
    size_t width = batch->length + batch->shift;
    for (size_t column = 0; column < width; batch->segments++, batch->segments_left--) {
        uint64_t count = batch->segments_left ? (uint64_t) * (const volatile int64_t *)batch->segments : 0;
        if (!count || count > width - column) {
            return 0;
        }
        count_up(batch->positions + column, smaller((size_t)count, batch->length - column));
        if (column >= batch->shift) { /* Nothing in its sample predicts a document's first token. */
            batch->labels[column - batch->shift] = IGNORED;
        }
        column += (size_t)count;
    }
    batch->positions += batch->length;
    return 1;
}

static int put_samples(Batch batch, const Sample *samples, size_t count, const Pieces *pieces, Mismatch *mismatch) {
    for (size_t number = 0; number < count; number++) {
        if (!put_tokens(&batch, &samples[number], pieces, mismatch) || (batch.positions && !put_documents(&batch))) {
            return 0;
        }
        batch.inputs += batch.length;
        batch.labels += batch.length;
    }
    return !batch.segments_left;
}

static PyObject *next_tokens(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Pieces pieces;
    PyObject *layouts;
    Py_ssize_t length;
    int shift;
    Py_buffer counts, inputs, labels, positions = {0}, segments = {0};
    if (!PyArg_ParseTuple(arguments, "O&y*O!npw*w*|w*y*", to_pieces, &pieces, &counts, &PyTuple_Type, &layouts, &length,
                          &shift, &inputs, &labels, &positions, &segments)) {
        return NULL;
    }
    size_t count = (size_t)PyTuple_Size(layouts), slots;
    Batch batch = {(size_t)length, (size_t)shift, inputs.buf, labels.buf, positions.buf, segments.buf, (size_t)segments.len / 8};
    Sample *samples = PyMem_Calloc(count, sizeof(Sample));
    Mismatch mismatch = {0};
    if (!samples) {
        PyErr_NoMemory();
    } else if (length < 1 || __builtin_mul_overflow(count, batch.length, &slots)) {
        refuse("The length is out of range.");
    } else if (check_array(&counts, count, 8) == 0 && check_array(&inputs, slots, 8) == 0 &&
               check_array(&labels, slots, 8) == 0 && check_array(&positions, batch.positions ? slots : 0, 8) == 0 &&
               check_array(&segments, batch.segments_left, 8) == 0 &&
               parse_samples(samples, layouts, counts.buf, &pieces, batch.length + batch.shift) == 0) {
        int is_done;
        Py_BEGIN_ALLOW_THREADS
        is_done = put_samples(batch, samples, count, &pieces, &mismatch);
        Py_END_ALLOW_THREADS
        if (!is_done && !mismatch.piece) {
            refuse("The segments must fill each sample exactly.");
        }
    }
    PyMem_Free(samples);
    Py_buffer *held[] = {&counts, &inputs, &labels, &positions, &segments};
    for (size_t number = 0; number < sizeof held / sizeof *held; number++) {
        PyBuffer_Release(held[number]);
    }
    return finish(&pieces, mismatch);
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

static PyMethodDef functions[] = {
    {"checksums", checksums, METH_VARARGS, NULL},     {"gather", gather, METH_VARARGS, NULL},
    {"widen", widen_array, METH_VARARGS, NULL},       {"next_tokens", next_tokens, METH_VARARGS, NULL},
    {"read_ranges", read_ranges, METH_VARARGS, NULL}, {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "guideloom._kernels._native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "VECTORS", choose_vectors()) < 0 ||
                   PyModule_AddStringConstant(module, "CHECKSUMS", choose_checksums()) < 0)) {
        Py_CLEAR(module);
    }
    return module;
}
