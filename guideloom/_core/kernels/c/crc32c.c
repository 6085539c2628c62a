/* CRC32C of blocks: by the processor's own instruction if it has one, and otherwise by tables. */

#include <string.h>

#include "kernels.h"

#if defined(X86_64)
#include <nmmintrin.h>
#define WITH_CRC __attribute__((target("sse4.2")))
#define ADD_WORD(crc, word) _mm_crc32_u64(crc, word)
#elif defined(ARM64) && defined(__clang__)
#define WITH_CRC __attribute__((target("crc")))
#define ADD_WORD(crc, word) __builtin_arm_crc32cd((uint32_t)(crc), word)
#elif defined(ARM64)
#include <arm_acle.h>
#define WITH_CRC __attribute__((target("+crc")))
#define ADD_WORD(crc, word) __crc32cd((uint32_t)(crc), word)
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

enum { QUARTER = BLOCK / 4 };

static int has_instruction;

/* skips[n][value] is what byte n of a CRC becomes after a quarter of a block of zeros. */
static uint32_t skips[4][256];

static void fill_skips(void) {
    for (int byte = 0; byte < 4; byte++) {
        for (uint32_t value = 0; value < 256; value++) {
            uint32_t crc = value << 8 * byte;
            for (int zero = 0; zero < QUARTER; zero++) {
                crc = (crc >> 8) ^ tables[0][crc & 255];
            }
            skips[byte][value] = crc;
        }
    }
}

INLINE uint32_t skip_quarter(uint32_t crc) {
    return skips[0][crc & 255] ^ skips[1][crc >> 8 & 255] ^ skips[2][crc >> 16 & 255] ^ skips[3][crc >> 24];
}

/* Each instruction waits three cycles for the one before it, so the quarters take turns, and are joined afterwards. */
WITH_CRC INLINE uint32_t of_whole_block(const uint8_t *data) {
    uint64_t crcs[4] = {UINT32_MAX, 0, 0, 0};
#pragma GCC unroll 8
    for (size_t place = 0; place < QUARTER; place += 8) {
        for (size_t quarter = 0; quarter < 4; quarter++) {
            crcs[quarter] = ADD_WORD(crcs[quarter], word_at(data + quarter * QUARTER + place));
        }
    }
    uint32_t crc = (uint32_t)crcs[0];
    for (size_t quarter = 1; quarter < 4; quarter++) {
        crc = skip_quarter(crc) ^ (uint32_t)crcs[quarter];
    }
    return ~crc;
}

WITH_CRC static void by_instruction(uint32_t *out, const uint8_t *data, size_t size) {
    for (; size >= BLOCK; data += BLOCK, size -= BLOCK) {
        *out++ = of_whole_block(data);
    }
    if (size) {
        *out = by_tables(data, size);
    }
}

#endif

const char *choose_checksums(void) {
    fill_tables();
#ifdef WITH_CRC
    fill_skips();
#endif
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
