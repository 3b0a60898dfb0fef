/* The thread pool and the programs that it runs. This is the one definition of their memory: codegen/cpu/pool.c and
 * the C library include it, and Python reads it through header.py.
 *
 * An artifact carries the machine code of the pool that it was made with, and a process shares one pool among all its
 * programs. So the layouts and functions here are part of the artifact format.
 */
#pragma once

#include <pthread.h>
#include <stdint.h>

/* An address that a kernel uses: so many bytes from one of the bases of the running call. */
struct reference {
    int64_t base;
    int64_t offset;
};

/* Does the tasks from `first` up to `end`. A check that fails returns 1, with its value at the start of `scratch`. */
typedef int kernel_function(void *const *bases, const struct reference *references, uint64_t first, uint64_t end,
                            void *scratch);

struct step {
    kernel_function *kernel;
    const struct reference *references;
    uint64_t tasks;
    uint64_t parts; /* the most that are worth making; 1 for a check */
};

/* In these two, what different threads write lies in different cache lines. */

/* A thread, and the part of each job that is meant for it. Member 0 is the caller, and uses only the first two. */
struct member {
    _Atomic uint64_t claim;  /* the last epoch in which some thread took this part */
    _Atomic uint64_t pieces; /* how many at the end of the part no thread has begun */
    _Alignas(64) struct pool *pool;
    uint64_t number;
    void *scratch;
    pthread_t thread;
};

struct pool {
    _Atomic uint64_t epoch; /* counts jobs; the present one is `step` on `bases` */
    const struct step *step;
    void *const *bases;
    uint64_t threads;
    _Alignas(64) _Atomic uint64_t parts_done; /* over all epochs */
    _Alignas(64) _Atomic uint64_t is_busy;
    _Alignas(64) _Atomic uint64_t sleepers;
    _Atomic uint64_t is_stopping;
    _Alignas(64) uint64_t mutex[20]; /* room for any system's pthread_mutex_t */
    uint64_t condition[20];          /* and pthread_cond_t */
    struct member members[];         /* one for each thread */
};

/* Sets up a zeroed pool of `threads` members. Each but the first gets `scratch_bytes` of `scratch`.
 * If the system refuses a thread, the pool makes do with those that it has. */
void gradkiln_start(struct pool *pool, uint64_t threads, char *scratch, uint64_t scratch_bytes);

/* Runs steps in order. Returns 0, or 1 + the number of the step whose check failed. */
uint64_t gradkiln_run(struct pool *pool, const struct step *steps, uint64_t count, void *const *bases, void *scratch);

/* Ends the workers, and waits for them. */
void gradkiln_stop(struct pool *pool);
