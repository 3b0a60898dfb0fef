/* Programs with branches, loops or sizes from data. Commands say which step runs next, and move the bases that the
 * steps address. Like pool.h, this is the one definition of their memory, and part of the artifact format.
 *
 * This lies above the pool, and is handed its function, since the running pool may be that of an older artifact.
 */
#pragma once

#include "sizes.h"
#include "team.h"

/* As `Action` and `Stop` of flow.py, which says what each means. */
enum { RUN, EXCHANGE, JUMP, BRANCH, TRIP, TRIP_BACKWARD, ROW, READ, FIT, ALLOCATE };
enum { DONE, PAUSED, NEEDS_HOST, CHECK_FAILED, SIZE_FAILED };

/* `offset` and `size` are sizes, in the sense of sizes.h. */
struct command {
    int64_t action;
    int64_t number;
    int64_t base;
    int64_t offset;
    int64_t size;
};

/* One call's way through the commands. */
struct course {
    uint64_t next; /* the command to go on from */
    /* It is done on leaving the commands from `first` up to `end`. */
    uint64_t first;
    uint64_t end;
    /* It may pause before a command below `harmless`, when it has run for so many nanoseconds. */
    uint64_t harmless;
    int64_t patience;
    uint64_t failed; /* after SIZE_FAILED, the number of the instruction */
    int64_t row;     /* that of the trip which began last */
    const struct command *commands;
    int64_t *counters; /* one for each command, and 0 at the start: trips so far, or bytes that the host has provided */
    void **bases;
    const struct step *steps;
    /* For a program with a size program: what gradkiln_evaluate_sizes() was given. */
    const struct size_program *sizes;
    int64_t *values;
    struct step *own_steps;
    struct reference *references;
    int64_t *times; /* for a profile, or null: the nanoseconds that each command has taken */
};

typedef uint64_t run_function(struct pool *pool, const struct step *steps, uint64_t count, void *const *bases,
                              void *scratch);

/* Goes on until it must stop, and returns why. Unless it is DONE, `next` is the command that it has not completed.
 * `run` is the gradkiln_run() that came with the pool. */
uint64_t gradkiln_follow(struct course *course, run_function *run, struct pool *pool, void *scratch);

/* Does the same on borrowed threads. */
uint64_t gradkiln_follow_in_team(struct course *course, struct team *team, void *scratch);
