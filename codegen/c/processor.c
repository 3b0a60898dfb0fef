/* Asks the processor what it can run. */
#include "processor.h"

#include <stdint.h>
#include <string.h>

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

enum { EAX, EBX, ECX, EDX };

#define BASIC_LEAF 1
enum { SSE3 = 1 << 0, SSSE3 = 1 << 9, FMA = 1 << 12, CMPXCHG16B = 1 << 13, SSE4_1 = 1 << 19, SSE4_2 = 1 << 20 };
enum { MOVBE = 1 << 22, POPCNT = 1 << 23, OSXSAVE = 1 << 27, AVX = 1 << 28, F16C = 1 << 29 };

#define STRUCTURED_LEAF 7
enum { BMI1 = 1 << 3, AVX2 = 1 << 5, BMI2 = 1 << 8 };
enum { AVX512F = 1 << 16, AVX512DQ = 1 << 17, AVX512CD = 1 << 28, AVX512BW = 1 << 30 };
#define AVX512VL (1u << 31)
enum { AVX512VNNI = 1 << 11 };
/* These are in its subleaf 1. */
enum { AVXVNNI = 1 << 4, AVX512BF16 = 1 << 5 };

#define EXTENDED_LEAF 0x80000001
enum { LZCNT = 1 << 5 };

/* The bits of XCR0 that say which registers the system saves. */
enum { YMM_STATE = 0x06, ZMM_STATE = 0xE6 };

static bool has_features(uint32_t leaf, int which, uint32_t features) {
    int registers[4];
    __cpuidex(registers, (int)leaf, 0);
    return ((uint32_t)registers[which] & features) == features;
}

static bool has_later_features(uint32_t features) {
    int registers[4];
    __cpuidex(registers, STRUCTURED_LEAF, 0);
    if (registers[EAX] < 1) return false;
    __cpuidex(registers, STRUCTURED_LEAF, 1);
    return ((uint32_t)registers[EAX] & features) == features;
}

/* This faults without OSXSAVE. */
static bool system_saves(int state) { return (_xgetbv(0) & state) == state; }

static bool runs_v2(void) {
    return has_features(BASIC_LEAF, ECX, SSE3 | SSSE3 | CMPXCHG16B | SSE4_1 | SSE4_2 | POPCNT);
}

static bool runs_v3(void) {
    return runs_v2() && has_features(BASIC_LEAF, ECX, FMA | MOVBE | OSXSAVE | AVX | F16C) &&
           has_features(STRUCTURED_LEAF, EBX, BMI1 | AVX2 | BMI2) && has_features(EXTENDED_LEAF, ECX, LZCNT) &&
           system_saves(YMM_STATE);
}

static bool runs_v4(void) {
    return runs_v3() && has_features(STRUCTURED_LEAF, EBX, AVX512F | AVX512DQ | AVX512CD | AVX512BW | AVX512VL) &&
           system_saves(ZMM_STATE);
}

static bool runs_v4_vnni(void) { return runs_v4() && has_features(STRUCTURED_LEAF, ECX, AVX512VNNI); }

bool processor_runs(const char *target) {
    if (!strcmp(target, "x86-64-v2")) return runs_v2();
    if (!strcmp(target, "x86-64-v3")) return runs_v3();
    if (!strcmp(target, "x86-64-v3+vnni")) return runs_v3() && has_later_features(AVXVNNI);
    if (!strcmp(target, "x86-64-v4")) return runs_v4();
    if (!strcmp(target, "x86-64-v4+vnni")) return runs_v4_vnni();
    return !strcmp(target, "x86-64-v4+bf16") && runs_v4_vnni() && has_later_features(AVX512BF16);
}

#else

#include <sys/auxv.h>

bool processor_runs(const char *target) {
    if (!strcmp(target, "aarch64")) return true;
    return !strcmp(target, "aarch64+dotprod") && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
}

#endif
