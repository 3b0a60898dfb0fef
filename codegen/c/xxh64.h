#pragma once

#include <stddef.h>
#include <stdint.h>

enum { XXH64_DIGITS = 16 };

/* Writes the XXH64 of some bytes as hexadecimal digits, and a zero. */
void xxh64_digits(const char *data, size_t size, uint64_t seed, char digits[XXH64_DIGITS + 1]);
