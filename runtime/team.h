/* Runs a program on the threads of an OpenMP runtime that the process already has, in the place of the pool's own. */
#pragma once

#include "pool.h"

typedef void region_function(void *argument);
/* These two are GOMP_parallel and omp_get_thread_num, which GNU's, LLVM's and Intel's runtimes all have. */
typedef void parallel_function(region_function *region, void *argument, unsigned threads, unsigned flags);
typedef int number_function(void);

struct team {
    struct pool *pool; /* zeroed, but for `threads` and each member's `scratch`; it is never started */
    parallel_function *parallel;
    number_function *thread_number;
    _Atomic uint64_t is_busy;
};

typedef uint64_t borrower_function(struct pool *pool, void *argument);

/* Returns what `borrower` does for a pool whose workers are the team's threads, or for null if they cannot be had. */
uint64_t gradkiln_borrow(struct team *team, borrower_function *borrower, void *argument);

/* Does what gradkiln_run() does. */
uint64_t gradkiln_run_in_team(struct team *team, const struct step *steps, uint64_t count, void *const *bases,
                              void *scratch);
