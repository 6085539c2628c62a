/* The loops that make int64 arrays. Each is written once, and compiled again for AVX2 on x86-64. */

#include <string.h>

#include "kernels.h"

/* The first loop is the second with a constant stride, which lets the compiler use vectors. */
#define WIDEN(type)                                                \
    if (field.stride == sizeof(type)) {                            \
        for (size_t row = 0; row < count; row++) {                 \
            type value;                                            \
            memcpy(&value, in + row * sizeof value, sizeof value); \
            out[row] = (int64_t)value;                             \
        }                                                          \
    } else {                                                       \
        for (size_t row = 0; row < count; row++) {                 \
            type value;                                            \
            memcpy(&value, in + row * field.stride, sizeof value); \
            out[row] = (int64_t)value;                             \
        }                                                          \
    }

INLINE void widen_loop(int64_t *restrict out, const uint8_t *restrict rows, size_t count, Field field) {
    const uint8_t *in = rows + field.offset;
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

INLINE void mask_of_size(int64_t *restrict labels, const uint8_t *restrict rows, size_t count, Field mask, size_t size) {
    uint64_t bits = UINT64_MAX >> (64 - 8 * size + (mask.kind == 'f')); /* A float's sign is left out: -0.0 is zero. */
    for (size_t row = 0; row < count; row++) {
        uint64_t value = 0;
        memcpy(&value, rows + row * mask.stride + mask.offset, size);
        labels[row] = value & bits ? labels[row] : IGNORED;
    }
}

INLINE void mask_loop(int64_t *labels, const uint8_t *rows, size_t count, Field mask) {
    switch (mask.size) {
    case 1: mask_of_size(labels, rows, count, mask, 1); break;
    case 2: mask_of_size(labels, rows, count, mask, 2); break;
    case 4: mask_of_size(labels, rows, count, mask, 4); break;
    default: mask_of_size(labels, rows, count, mask, 8);
    }
}

INLINE void count_loop(int64_t *out, size_t count) {
    for (size_t place = 0; place < count; place++) {
        out[place] = (int64_t)place;
    }
}

#define DEFINE_LOOPS(name, attributes)                                                                    \
    attributes static void widen_##name(int64_t *out, const uint8_t *rows, size_t count, Field field) {  \
        widen_loop(out, rows, count, field);                                                              \
    }                                                                                                     \
    attributes static void mask_##name(int64_t *labels, const uint8_t *rows, size_t count, Field mask) { \
        mask_loop(labels, rows, count, mask);                                                             \
    }                                                                                                     \
    attributes static void count_##name(int64_t *out, size_t count) { count_loop(out, count); }

DEFINE_LOOPS(plain, )
#ifdef X86_64
DEFINE_LOOPS(avx2, __attribute__((target("avx2"))))
#endif

void (*widen)(int64_t *, const uint8_t *, size_t, Field) = widen_plain;
void (*apply_mask)(int64_t *, const uint8_t *, size_t, Field) = mask_plain;
void (*count_up)(int64_t *, size_t) = count_plain;

const char *choose_vectors(void) {
#if defined(X86_64)
    if (!__builtin_cpu_supports("avx2")) {
        return "SSE2";
    }
    widen = widen_avx2;
    apply_mask = mask_avx2;
    count_up = count_avx2;
    return "AVX2";
#elif defined(ARM64)
    return "NEON"; /* Every ARM64 processor has it, so the plain loops use it. */
#else
    return "plain loops";
#endif
}
