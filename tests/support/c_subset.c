/* Uses every construct that gradkiln's C compiler has, and prints what each gives. gcc must print the same. */
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

int printf(const char *format, ...);

static int calls;

static void show(long long value) { printf("%lld\n", value); }

/* Leaves a trace of the order in which it is called. */
static int noted(int value) {
    calls = calls * 3 % 1000 + value + 1;
    return value;
}

#define MINUS_ONE -1
#define TWICE_TWO (TWO + TWO) // a macro may name a later one
#define TWO 2
#define calls calls
#ifdef TWO
#ifndef TWO
#error skipped
#else
#define CHOSEN 1
#endif
#else
#ifndef MISSING
#define CHOSEN 2
#endif
#endif

static void preprocessing(void) {
    show(-MINUS_ONE + /* " */ TWICE_TWO * CHOSEN);
    printf("TWO /* stays */ // too %c\n", '"');
}

static void literals(void) {
    show(017 + 0x1F + 0 + 'a' + '\n' + '\0' + '\x7f' + '\377' + '\'');
    show(sizeof 2147483647 + 10 * sizeof 2147483648 + 100 * sizeof 0x80000000 + 1000 * sizeof 1L + 10000 * sizeof 'a');
    show((-1 < 0x7FFFFFFF) + 2 * (-1 < 0x80000000) + 4 * (-1 < 2147483648) + 8 * (-1 < 1u) + 16 * (-1L < 1u));
    show(0xFFFFFFFFFFFFFFFF >> 60);
    show(sizeof "a\tb\101\x41\\" "é");
    printf("a\tb\101\x41\\\"" "é\n");
}

enum colour { RED, GREEN = RED + 5, BLUE };
typedef enum { BELOW = -2, ABOVE } side;

static void enums(void) {
    enum colour colour = BLUE;
    side one = ABOVE;
    show(colour * 100 + ABOVE);
    show((colour - 7 < 0) + 2 * (one - 7 < 0) + 4 * (BLUE - 7 < 0));
}

typedef struct { short x, y; } point;
struct shape {
    char kind;
    point corners[3];
    struct shape *next;
    bool is_filled;
    _Alignas(32) int area;
    unsigned char tail[];
};
struct line { const char *name; point from, to; int (*measure)(int); };

static const struct line lines[] = {{"first", {1, 2}, {3, 4}, noted}, {.to = {.y = 9}, NULL, .name = "second"}};
static point moved = {5};

static void structs(void) {
    struct shape shape = {'k', {{1, 2}, {3, 4}}, .is_filled = 256}, *p = &shape;
    show(sizeof shape + 1000 * _Alignof(struct shape) + 100000 * (long)((uintptr_t)p % 32));
    show((char *)&p->next - (char *)p);
    show((char *)&p->area - (char *)p);
    show((char *)p->tail - (char *)p);
    show(shape.corners[1].y + 10 * shape.corners[2].x + 100 * shape.is_filled + 1000 * !shape.next);
    p->next = p;
    point copy = p->next->next->corners[1], pair[2] = {copy, lines[0].from};
    shape.corners[0] = shape.corners[2] = pair[1];
    copy.x++;
    show(copy.x + 10 * pair[0].x + 100 * shape.corners[0].y + 1000 * (*p).corners[2].x);
    moved.y += 2;
    show(moved.x * moved.y);
    for (size_t i = 0; i < sizeof lines / sizeof *lines; i++)
        printf("%s %d %d %d\n", lines[i].name, lines[i].from.x, lines[i].to.y,
               lines[i].measure ? lines[i].measure(7) : -1);
}

static int sum(const int values[], unsigned char count, int weigh(int)) {
    int total = 0;
    for (const int *p = values; p < values + count;) total += (*weigh)(*p++);
    return total;
}

static void pointers(void) {
    int grid[3][4] = {{1, 2, 3, 4}, {5, 6}, {9}}, *p = &grid[1][1], (*row)[4] = grid;
    unsigned one = 1;
    signed char back = -2;
    show(sum(grid[0], 4, noted));
    show(sum(*++row, 2, &noted));
    show(*(p - one) + 10 * (grid[0] + 3)[back] + 100 * 2[grid[0]] + 1000 * *(1 + grid[0]));
    show((grid[1] - p) + 10 * (&grid[2] - grid) + 100 * sizeof grid + 10000 * sizeof *row);
    p += 2;
    p -= 1;
    --p;
    show(*p + 10 * (p > grid[1]) + 100 * (p == NULL) + 1000 * (0 != p) + 10000 * (bool)p);
    void *any = one ? p : NULL;
    show(*(one ? (int *)any : 0) + ((void *)-1 == (void *)0xFFFFFFFFFFFFFFFF) + (int)(long)(char *)(long)back);
    uint32_t word;
    show(*(char *)memcpy(&word, "\1\2\3\4\5" + 1, sizeof word));
    show(word);
    errno = 5;
    show(errno++ + strlen("four"));
}

static signed char narrow(signed char small, unsigned short wide, bool flag) { return small + wide + flag; }

static inline int first_multiple(int of) {
    for (int i = 1;; i++)
        if (i % of == 0) return i;
}

static int factorial(int n);

static void control(void) {
    int total = 0, i = 100;
    for (int i = 0, j = 9; i < j; i++) {
        if (i == 1) continue;
        int k = 0;
        while (true)
            if (++k > i) break;
        do {
            total += k;
            if (k % 2) continue;
            total *= 2;
        } while (--k > 2);
        if (i == 6) break; else if (i == 2) j--; else ;
    }
    {
        int i = 5;
        total += i;
    }
    do total++; while (0);
    while (0) total = 0;
    show(total + i + first_multiple(7) + factorial(5));
    show(noted(0) && noted(1));
    show(noted(2) || noted(3));
    show(!(noted(4) && (noted(0) || !noted(5))));
    show(noted(0) ? noted(1) : noted(2) ? noted(3) : noted(4));
    show(sizeof noted(9) + sizeof(i++) + i + (i ? -1 : 1u));
    (void)noted(8);
    show(calls);
    show(narrow(200, -1, 2));
    signed char small = -3;
    printf("%d %u %lu\n", small, (unsigned short)small, (unsigned long)small);
    bool flag = false;
    flag++;
    flag += 255;
    show(flag + (small = 300) + (i = total = 4));
}

static int factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

static _Atomic uint32_t counter;

static void atomics(void) {
    atomic_store(&counter, 5);
    show(atomic_fetch_add(&counter, 3));
    show(atomic_fetch_sub_explicit(&counter, 9, memory_order_relaxed));
    show(atomic_exchange_explicit(&counter, 20, memory_order_acq_rel));
    uint32_t expected = 19;
    for (int attempt = 0; attempt < 2; attempt++) {
        show(atomic_compare_exchange_strong(&counter, &expected, 30));
        show(expected + atomic_load_explicit(&counter, memory_order_acquire));
    }
    atomic_store_explicit(&counter, -1, memory_order_release);
    show(atomic_load(&counter));
}

int main(void) {
    preprocessing();
    literals();
    enums();
    structs();
    pointers();
    control();
    atomics();
    return 0;
}
