/* Runs kernels on buffers that touch a page which can be neither read nor written.

   The input has, for each kernel, 64-bit counts of its tasks, its buffers and its size arguments, then those arguments,
   and then each buffer's size, the offset of its first element, and its bytes. A kernel runs twice: with such a page
   after each buffer and all its tasks at once, and with one before and its tasks in two ranges. Each run prints the
   kernel's status, or -1 for a fault, and then the buffers. */
#define _GNU_SOURCE
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* ROOM is a multiple of any size of page. */
enum { BUFFERS = 12, ARGUMENTS = 64, SCRATCH = 1 << 20, ROOM = 1 << 22 };

typedef int kernel(char **bases, int64_t *references, int64_t first, int64_t end, char *scratch);
extern kernel *const kernels[];

static sigjmp_buf escape;
static char given[BUFFERS][ROOM], *rooms[BUFFERS], *bases[BUFFERS], *scratch;
static int64_t references[2 * (BUFFERS + ARGUMENTS)], sizes[BUFFERS];

static void on_fault(int signal) { siglongjmp(escape, signal); }

static char *fenced_room(void) {
    char *memory = mmap(NULL, 3 * ROOM, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory + ROOM, ROOM, PROT_READ | PROT_WRITE)) exit(2);
    return memory + ROOM;
}

static int64_t read_count(void) {
    int64_t count;
    if (fread(&count, sizeof count, 1, stdin) != 1 || count > ROOM) exit(3);
    return count;
}

static int64_t status_of(kernel *run, int64_t middle, int64_t tasks) {
    if (tasks <= 0) return 0;
    if (sigsetjmp(escape, 1)) return -1;
    return run(bases, references, middle, tasks, scratch) | run(bases, references, 0, middle, scratch);
}

int main(void) {
    signal(SIGSEGV, on_fault);
    scratch = fenced_room() + ROOM - SCRATCH;
    for (int i = 0; i < BUFFERS; i++) rooms[i] = fenced_room();
    for (kernel *const *run = kernels; *run; run++) {
        int64_t tasks = read_count(), count = read_count(), arguments = read_count();
        for (int i = 0; i < arguments; i++) references[2 * (count + i) + 1] = read_count();
        for (int i = 0; i < count; i++) {
            sizes[i] = read_count();
            references[2 * i] = i;
            references[2 * i + 1] = read_count();
            if (sizes[i] && fread(given[i], sizes[i], 1, stdin) != 1) exit(4);
        }
        for (int at_end = 1; at_end >= 0; at_end--) {
            for (int i = 0; i < count; i++) {
                bases[i] = at_end ? rooms[i] + ROOM - sizes[i] : rooms[i];
                memcpy(bases[i], given[i], sizes[i]);
            }
            int64_t status = status_of(*run, at_end ? 0 : tasks * 2 / 3, tasks);
            fwrite(&status, sizeof status, 1, stdout);
            for (int i = 0; i < count; i++) fwrite(bases[i], sizes[i], 1, stdout);
        }
    }
    return 0;
}
