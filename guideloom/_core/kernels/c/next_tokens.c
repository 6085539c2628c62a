/* A next-token batch in one pass: each sample is checked, widened, and given its labels and positions. */

#include "walk.h"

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

static int parse_samples(Sample *samples, PyObject *layouts, const int64_t *counts, const Pieces *pieces,
                         size_t width) {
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
    const volatile uint64_t *segments; /* The lengths of the parts of documents that fill the samples. */
    size_t segments_left;
} Batch;

/* Write the inputs and labels that some rows give, which stand at `column` of their sample. */
INLINE void put_rows(const Batch *batch, const Sample *sample, size_t column, Rows rows) {
    size_t half = rows.ahead.size / 2; /* Each of the two conversions prefetches one. */
    Rows inputs = {rows.at, smaller(rows.count, batch->length - column), {rows.ahead.at, half}};
    widen(batch->inputs + column, &inputs, sample->tokens);

    size_t skipped = column ? 0 : batch->shift; /* The first token is no label. */
    Rows targets = {rows.at + skipped * sample->tokens.stride, rows.count - skipped, rows.ahead};
    if (half) {
        targets.ahead = (Ahead){rows.ahead.at + half, rows.ahead.size - half};
    }
    int64_t *labels = batch->labels + (column + skipped - batch->shift);
    widen(labels, &targets, sample->tokens);
    if (sample->mask.size) {
        apply_mask(labels, &targets, sample->mask);
    }
}

/* Returns whether the sample's pieces are sound. */
static int put_tokens(const Batch *batch, const Sample *sample, Walk *walk) {
    size_t column = 0, length = batch->length, shift = batch->shift;
    for (size_t number = sample->first; number < sample->last; number++) {
        visit(walk, number);
        for (Rows rows; (rows = next_rows(walk, sample->tokens.stride)).count; column += rows.count) {
            put_rows(batch, sample, column, rows);
        }
        if (walk->is_damaged) {
            return 0;
        }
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
        uint64_t count = batch->segments_left ? *batch->segments : 0;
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

static int put_samples(Batch batch, const Sample *samples, size_t count, Walk *walk) {
    for (size_t number = 0; number < count; number++) {
        if (!put_tokens(&batch, &samples[number], walk) || (batch.positions && !put_documents(&batch))) {
            return 0;
        }
        batch.inputs += batch.length;
        batch.labels += batch.length;
    }
    return !batch.segments_left;
}

PyObject *next_tokens(PyObject *Py_UNUSED(module), PyObject *arguments) {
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
    Batch batch = {(size_t)length, (size_t)shift, inputs.buf, labels.buf, positions.buf,
                   segments.buf, (size_t)segments.len / 8};
    Sample *samples = PyMem_Calloc(count, sizeof(Sample));
    Walk walk = {.pieces = &pieces};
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
        is_done = put_samples(batch, samples, count, &walk);
        Py_END_ALLOW_THREADS
        if (!is_done && !walk.is_damaged) {
            refuse("The segments must fill each sample exactly.");
        }
    }
    PyMem_Free(samples);
    Py_buffer *held[] = {&counts, &inputs, &labels, &positions, &segments};
    for (size_t number = 0; number < sizeof held / sizeof *held; number++) {
        PyBuffer_Release(held[number]);
    }
    return finish(&pieces, &walk);
}
