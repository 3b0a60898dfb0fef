/* The hash XXH64, for little-endian processors. */
#include "xxh64.h"

#include <stdio.h>
#include <string.h>

#define PRIME_1 0x9E3779B185EBCA87u
#define PRIME_2 0xC2B2AE3D27D4EB4Fu
#define PRIME_3 0x165667B19E3779F9u
#define PRIME_4 0x85EBCA77C2B2AE63u
#define PRIME_5 0x27D4EB2F165667C5u

static inline uint64_t read_word(const char *data, size_t size) {
    uint64_t word = 0;
    memcpy(&word, data, size);
    return word;
}

static inline uint64_t rotate_left(uint64_t word, int bits) { return (word << bits) | (word >> (64 - bits)); }

static inline uint64_t accumulate(uint64_t lane, uint64_t word) {
    return rotate_left(lane + word * PRIME_2, 31) * PRIME_1;
}

static inline uint64_t merge(uint64_t hash, uint64_t lane) { return (hash ^ accumulate(0, lane)) * PRIME_1 + PRIME_4; }

/* Hashes whole stripes of 32 bytes, in four independent lanes. */
static uint64_t hash_stripes(const char *data, const char *end, uint64_t seed) {
    uint64_t a = seed + PRIME_1 + PRIME_2, b = seed + PRIME_2, c = seed, d = seed - PRIME_1;
    for (; data < end; data += 32) {
        a = accumulate(a, read_word(data, 8));
        b = accumulate(b, read_word(data + 8, 8));
        c = accumulate(c, read_word(data + 16, 8));
        d = accumulate(d, read_word(data + 24, 8));
    }
    uint64_t hash = rotate_left(a, 1) + rotate_left(b, 7) + rotate_left(c, 12) + rotate_left(d, 18);
    return merge(merge(merge(merge(hash, a), b), c), d);
}

void xxh64_digits(const char *data, size_t size, uint64_t seed, char digits[XXH64_DIGITS + 1]) {
    const char *end = data + size, *rest = end - size % 32;
    uint64_t hash = size + (size >= 32 ? hash_stripes(data, rest, seed) : seed + PRIME_5);
    for (; end - rest >= 8; rest += 8)
        hash = rotate_left(hash ^ accumulate(0, read_word(rest, 8)), 27) * PRIME_1 + PRIME_4;
    for (; end - rest >= 4; rest += 4)
        hash = rotate_left(hash ^ (read_word(rest, 4) * PRIME_1), 23) * PRIME_2 + PRIME_3;
    for (; rest < end; rest++) hash = rotate_left(hash ^ (read_word(rest, 1) * PRIME_5), 11) * PRIME_1;
    hash = (hash ^ (hash >> 33)) * PRIME_2;
    hash = (hash ^ (hash >> 29)) * PRIME_3;
    hash ^= hash >> 32;
    snprintf(digits, XXH64_DIGITS + 1, "%016llx", (unsigned long long)hash);
}
