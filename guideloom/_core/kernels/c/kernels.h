/* The loops. They check nothing and know nothing of Python: module.c gives them only memory that they may use. */

#ifndef GUIDELOOM_KERNELS_H
#define GUIDELOOM_KERNELS_H

#include <stddef.h>
#include <stdint.h>

#if !defined(__GNUC__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernels need GCC or Clang, and a little-endian processor."
#endif

/* Define PORTABLE to leave out all that depends on the processor. */
#if defined(__x86_64__) && !defined(PORTABLE)
#define X86_64
#elif defined(__aarch64__) && !defined(PORTABLE)
#define ARM64
#endif

#define INLINE static inline __attribute__((always_inline))

enum { BLOCK = 1024, CACHE_LINE = 64, IGNORED = -100 };

INLINE size_t smaller(size_t one, size_t other) { return one < other ? one : other; }

INLINE size_t blocks_in(size_t size) { return (size + BLOCK - 1) / BLOCK; }

/* A number in each row of a table. */
typedef struct {
    size_t stride; /* Bytes from one row to the next. */
    size_t offset;
    size_t size; /* 1, 2, 4 or 8 */
    int kind;    /* 'b', 'i', 'u' or 'f', as in NumPy. */
} Field;

/* Bytes that will be needed soon. */
typedef struct {
    const uint8_t *at;
    size_t size;
} Ahead;

typedef struct {
    const uint8_t *at;
    size_t count;
    Ahead ahead;
} Rows;

/* Ask for the bytes from `start` on. */
INLINE void prefetch(Ahead ahead, size_t start) {
    for (; start < ahead.size; start += CACHE_LINE) {
        __builtin_prefetch(ahead.at + start, 0, 2);
    }
}

/* Each of these picks the loops that suit this processor, and names their instructions. Call them first. */
const char *choose_checksums(void);
const char *choose_vectors(void);

/* Work out the CRC32C of each block of `size` bytes. The last block may be short. */
void block_checksums(uint32_t *out, const uint8_t *data, size_t size);

/* Convert a field of each row to int64, and meanwhile prefetch what lies ahead. */
extern void (*widen)(int64_t *out, const Rows *rows, Field field);

/* Set each label to IGNORED where its row's mask is zero. */
void apply_mask(int64_t *labels, const Rows *rows, Field mask);

/* Write 0, 1, 2 and so on. */
extern void (*count_up)(int64_t *out, size_t count);

#endif
