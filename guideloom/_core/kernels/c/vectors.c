/* The loops that make int64 arrays: plain ones, which the compiler vectorizes, and two for AVX2. */

#include <string.h>

#include "kernels.h"

#ifdef X86_64
#include <immintrin.h>
#endif

/* The first loop is the second with a constant stride, which lets the compiler use vectors. */
#define WIDEN(type)                                                \
    if (field.stride == sizeof(type)) {                            \
        for (size_t row = first; row < count; row++) {             \
            type value;                                            \
            memcpy(&value, in + row * sizeof value, sizeof value); \
            out[row] = (int64_t)value;                             \
        }                                                          \
    } else {                                                       \
        for (size_t row = first; row < count; row++) {             \
            type value;                                            \
            memcpy(&value, in + row * field.stride, sizeof value); \
            out[row] = (int64_t)value;                             \
        }                                                          \
    }

static void widen_from(size_t first, int64_t *restrict out, const Rows *rows, Field field) {
    size_t count = rows->count;
    if (first == count) {
        return;
    }
    const uint8_t *restrict in = rows->at + field.offset;
    int is_signed = field.kind == 'i';
    if (field.size == 1 && is_signed) {
        WIDEN(int8_t)
    } else if (field.size == 1) {
        WIDEN(uint8_t)
    } else if (field.size == 2 && is_signed) {
        WIDEN(int16_t)
    } else if (field.size == 2) {
        WIDEN(uint16_t)
    } else if (field.size == 4 && is_signed) {
        WIDEN(int32_t)
    } else if (field.size == 4) {
        WIDEN(uint32_t)
    } else {
        WIDEN(int64_t)
    }
}

static void widen_plain(int64_t *out, const Rows *rows, Field field) {
    prefetch(rows->ahead, 0);
    widen_from(0, out, rows, field);
}

static void count_plain(int64_t *out, size_t count) {
    for (size_t place = 0; place < count; place++) {
        out[place] = (int64_t)place;
    }
}

INLINE void mask_of_size(int64_t *labels, const uint8_t *at, size_t count, Field mask, size_t size) {
    uint64_t bits = UINT64_MAX >> (64 - 8 * size + (mask.kind == 'f')); /* A float's sign is left out: -0.0 is zero. */
    for (size_t row = 0; row < count; row++) {
        uint64_t value = 0;
        memcpy(&value, at + row * mask.stride + mask.offset, size);
        labels[row] = value & bits ? labels[row] : IGNORED;
    }
}

void apply_mask(int64_t *labels, const Rows *rows, Field mask) {
    switch (mask.size) {
    case 1: mask_of_size(labels, rows->at, rows->count, mask, 1); break;
    case 2: mask_of_size(labels, rows->at, rows->count, mask, 2); break;
    case 4: mask_of_size(labels, rows->at, rows->count, mask, 4); break;
    default: mask_of_size(labels, rows->at, rows->count, mask, 8);
    }
}

#ifdef X86_64

#define WITH_AVX2 __attribute__((target("avx2")))

WITH_AVX2 INLINE __m256i four_widened(const uint8_t *in, size_t size, int is_signed) {
    if (size == 2) {
        __m128i four = _mm_loadl_epi64((const void *)in);
        return is_signed ? _mm256_cvtepi16_epi64(four) : _mm256_cvtepu16_epi64(four);
    }
    __m128i four = _mm_loadu_si128((const void *)in);
    return is_signed ? _mm256_cvtepi32_epi64(four) : _mm256_cvtepu32_epi64(four);
}

/* Convert whole cache lines, with one prefetch for each: many in a row would wait for each other. Returns the bytes. */
WITH_AVX2 INLINE size_t widen_lines(int64_t *out, Rows rows, size_t size, int is_signed) {
    size_t done = 0;
    for (; done + CACHE_LINE <= rows.count * size; done += CACHE_LINE) {
        if (done < rows.ahead.size) {
            __builtin_prefetch(rows.ahead.at + done, 0, 2);
        }
        for (size_t byte = 0; byte < CACHE_LINE; byte += 4 * size, out += 4) {
            _mm256_storeu_si256((void *)out, four_widened(rows.at + done + byte, size, is_signed));
        }
    }
    return done;
}

WITH_AVX2 static void widen_avx2(int64_t *out, const Rows *rows, Field field) {
    size_t done = 0;
    if (field.stride == 2 && field.size == 2) {
        done = field.kind == 'i' ? widen_lines(out, *rows, 2, 1) : widen_lines(out, *rows, 2, 0);
    } else if (field.stride == 4 && field.size == 4) {
        done = field.kind == 'i' ? widen_lines(out, *rows, 4, 1) : widen_lines(out, *rows, 4, 0);
    }
    prefetch(rows->ahead, done);
    widen_from(done / field.stride, out, rows, field);
}

WITH_AVX2 static void count_avx2(int64_t *out, size_t count) {
#pragma GCC unroll 4
    for (size_t place = 0; place < count; place++) {
        out[place] = (int64_t)place;
    }
}

#endif

void (*widen)(int64_t *, const Rows *, Field) = widen_plain;
void (*count_up)(int64_t *, size_t) = count_plain;

const char *choose_vectors(void) {
#if defined(X86_64)
    if (!__builtin_cpu_supports("avx2")) {
        return "SSE2";
    }
    widen = widen_avx2;
    count_up = count_avx2;
    return "AVX2";
#elif defined(ARM64)
    return "NEON"; /* Every ARM64 processor has it, so the plain loops use it. */
#else
    return "plain loops";
#endif
}
