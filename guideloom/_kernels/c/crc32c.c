/* CRC32C of blocks: by the processor's own instruction if it has one, and otherwise by tables. */

#include <string.h>

#include "kernels.h"

#if defined(X86_64)
#include <nmmintrin.h>
#define WITH_CRC __attribute__((target("sse4.2")))
#define ADD_WORD(crc, word) _mm_crc32_u64(crc, word)
#define ADD_BYTE(crc, byte) _mm_crc32_u8(crc, byte)
#elif defined(ARM64) && defined(__clang__)
#define WITH_CRC __attribute__((target("crc")))
#define ADD_WORD(crc, word) __builtin_arm_crc32cd((uint32_t)(crc), word)
#define ADD_BYTE(crc, byte) __builtin_arm_crc32cb(crc, byte)
#elif defined(ARM64)
#include <arm_acle.h>
#define WITH_CRC __attribute__((target("+crc")))
#define ADD_WORD(crc, word) __crc32cd((uint32_t)(crc), word)
#define ADD_BYTE(crc, byte) __crc32cb(crc, byte)
#endif

#if defined(ARM64) && defined(__linux__)
#include <sys/auxv.h>
#endif

static const uint32_t POLYNOMIAL = 0x82F63B78;

/* tables[n][value] is the term of a byte that n more bytes follow. */
static uint32_t tables[8][256];

INLINE uint64_t word_at(const uint8_t *data) {
    uint64_t word;
    memcpy(&word, data, sizeof word);
    return word;
}

static void fill_tables(void) {
    for (uint32_t value = 0; value < 256; value++) {
        uint32_t term = value;
        for (int bit = 0; bit < 64; bit++) {
            term = (term >> 1) ^ (term & 1 ? POLYNOMIAL : 0);
            tables[bit / 8][value] = term;
        }
    }
}

static uint32_t by_tables(const uint8_t *data, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = word_at(data) ^ crc;
        crc = 0;
        for (int byte = 0; byte < 8; byte++) {
            crc ^= tables[7 - byte][(word >> 8 * byte) & 255];
        }
    }
    for (; size; data++, size--) {
        crc = (crc >> 8) ^ tables[0][(crc ^ *data) & 255];
    }
    return ~crc;
}

#ifdef WITH_CRC

static int has_instruction;

/* Each instruction waits three cycles for the one before it, so several blocks take turns. */
WITH_CRC INLINE size_t side_by_side(uint32_t *out, const uint8_t *data, size_t blocks) {
    uint64_t crcs[5] = {UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX};
#pragma GCC unroll 4
    for (size_t place = 0; place < BLOCK; place += 8) {
        for (size_t block = 0; block < blocks; block++) {
            crcs[block] = ADD_WORD(crcs[block], word_at(data + block * BLOCK + place));
        }
    }
    for (size_t block = 0; block < blocks; block++) {
        out[block] = ~(uint32_t)crcs[block];
    }
    return blocks;
}

WITH_CRC static void by_instruction(uint32_t *out, const uint8_t *data, size_t size) {
    while (size >= BLOCK) {
        size_t done;
        switch (size / BLOCK) {
        case 1: done = side_by_side(out, data, 1); break;
        case 2: done = side_by_side(out, data, 2); break;
        case 3: done = side_by_side(out, data, 3); break;
        case 5: done = side_by_side(out, data, 5); break;
        default: done = side_by_side(out, data, 4);
        }
        out += done;
        data += done * BLOCK;
        size -= done * BLOCK;
    }
    if (size) {
        uint32_t crc = UINT32_MAX;
        for (; size >= 8; data += 8, size -= 8) {
            crc = (uint32_t)ADD_WORD(crc, word_at(data));
        }
        for (; size; data++, size--) {
            crc = ADD_BYTE(crc, *data);
        }
        *out = ~crc;
    }
}

#endif

const char *choose_checksums(void) {
    fill_tables();
#if defined(X86_64)
    has_instruction = __builtin_cpu_supports("sse4.2");
    return has_instruction ? "SSE4.2" : "tables";
#elif defined(ARM64)
#if defined(__ARM_FEATURE_CRC32)
    has_instruction = 1;
#elif defined(__linux__)
    has_instruction = (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0;
#endif
    return has_instruction ? "ARMv8 CRC" : "tables";
#else
    return "tables";
#endif
}

void block_checksums(uint32_t *out, const uint8_t *data, size_t size) {
#ifdef WITH_CRC
    if (has_instruction) {
        by_instruction(out, data, size);
        return;
    }
#endif
    for (size_t start = 0; start < size; start += BLOCK) {
        *out++ = by_tables(data + start, size - start < BLOCK ? size - start : BLOCK);
    }
}
