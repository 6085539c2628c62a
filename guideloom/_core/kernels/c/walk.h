/* Going through pieces in steps of a few KiB, each of which is checked just before its use.
 *
 * Shuffled pieces miss every cache. So each step says where the next one's bytes lie, and those can arrive from main
 * memory while its own are being converted.
 */

#ifndef GUIDELOOM_WALK_H
#define GUIDELOOM_WALK_H

#include "arguments.h"

typedef struct {
    const Pieces *pieces;
    const Piece *piece; /* The current one. */
    size_t done;        /* Its bytes that have been handed out. */
    size_t checked;     /* Up to this byte of its memory, all is sound. */
    int is_damaged;     /* Whether the block at `checked` did not match its checksum. */
} Walk;

/* Go to the start of a piece. */
void visit(Walk *walk, size_t number);

/* Give the next rows of the current piece: none at its end, or if they are damaged. */
Rows next_rows(Walk *walk, size_t stride);

/* End a call: raise the memory's own error for damage, let go of the pieces, and return None or NULL. */
PyObject *finish(Pieces *pieces, const Walk *walk);

#endif
