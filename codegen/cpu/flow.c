/* Follows the commands of a program. Only a step that is worth sharing goes through the pool, so a trip round a small
 * body costs little more than the calls of its kernels. */
#define _GNU_SOURCE
#include "flow.h"

#include <stdbool.h>
#include <stddef.h>
#include <time.h>

enum {
    /* The clock is read after so much work, in which a command counts for 1 and a step also for its `size`. */
    WORK_PER_READING = 256,
    /* Two more reasons to stop, which stay within this file. */
    GOES_ON = SIZE_FAILED + 1,
    NEEDS_THREADS
};

/* Who does the steps. Without `run`, a step that is worth sharing stops the course. Without a pool, none is shared. */
struct runner {
    struct course *course;
    run_function *run;
    struct pool *pool;
    void *scratch;
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline int64_t number_for(const struct course *course, int64_t size) {
    return size < 0 ? course->values[~size] : size;
}

static inline char *address_in(const struct course *course, const struct command *command) {
    return (char *)course->bases[command->base] + number_for(course, command->offset);
}

static inline uint64_t run_step(const struct runner *runner, const struct step *step) {
    void *const *bases = runner->course->bases;
    if (step->parts > 1 && !runner->run) return NEEDS_THREADS;
    if (step->parts > 1 && runner->pool)
        return runner->run(runner->pool, step, 1, bases, runner->scratch) ? CHECK_FAILED : GOES_ON;
    return step->kernel(bases, step->references, 0, step->tasks, runner->scratch) ? CHECK_FAILED : GOES_ON;
}

/* Returns whether a scan has another trip to make. If not, it is ready to start again. */
static inline bool begin_trip(struct course *course, const struct command *command, int64_t *trips) {
    int64_t length = number_for(course, command->size), done = *trips;
    *trips = done < length ? done + 1 : 0;
    course->row = command->action == TRIP ? done : length - 1 - done;
    return done < length;
}

/* Does one of the commands that follow from a size in the data, or leaves it to the host. */
static uint64_t resize(struct course *course, const struct command *command, int64_t room) {
    uint64_t number = (uint64_t)command->number;
    if (command->action == READ) {
        int64_t size = *(int64_t *)address_in(course, command);
        uint64_t failed = gradkiln_evaluate_stage(course->sizes, course->values, number, size);
        course->failed = failed - 1;
        return failed ? SIZE_FAILED : GOES_ON;
    }
    if (command->action == FIT) {
        gradkiln_fit_steps(course->sizes, course->values, number, (uint64_t)command->size, course->own_steps,
                           course->references);
        return GOES_ON;
    }
    return number_for(course, command->size) <= room ? GOES_ON : NEEDS_HOST;
}

static uint64_t follow(const struct runner *runner) {
    struct course *course = runner->course;
    uint64_t next = course->next, first = course->first, end = course->end, stop = GOES_ON;
    int64_t credit = WORK_PER_READING, start = course->harmless ? nanoseconds() : 0;
    while (first <= next && next < end) {
        const struct command *command = &course->commands[next];
        int64_t action = command->action;
        uint64_t number = (uint64_t)command->number, following = next + 1;
        if (--credit < 0) {
            credit = WORK_PER_READING;
            if (next < course->harmless && nanoseconds() - start >= course->patience) stop = PAUSED;
            if (stop == PAUSED) break;
        }
        if (action == RUN) {
            stop = run_step(runner, &course->steps[number]);
            credit -= number_for(course, command->size);
        } else if (action == ROW) {
            course->bases[number] = address_in(course, command) + course->row * number_for(course, command->size);
        } else if (action == JUMP) {
            following = number;
        } else if (action == BRANCH) {
            if (!*address_in(course, command)) following = number;
        } else if (action == TRIP || action == TRIP_BACKWARD) {
            if (!begin_trip(course, command, &course->counters[next])) following = number;
        } else {
            stop = action == EXCHANGE ? NEEDS_HOST : resize(course, command, course->counters[next]);
        }
        if (stop != GOES_ON) break;
        next = following;
    }
    course->next = next;
    return stop == GOES_ON ? DONE : stop;
}

/* Follows one command at a time, so that other calls pay nothing for the clock. It makes no pause. */
static uint64_t follow_timed(const struct runner *runner) {
    struct course *course = runner->course;
    uint64_t first = course->first, end = course->end, harmless = course->harmless, stop = DONE;
    int64_t last = nanoseconds();
    course->harmless = 0;
    while (stop == DONE && first <= course->next && course->next < end) {
        uint64_t number = course->next;
        course->first = number;
        course->end = number + 1;
        stop = follow(runner);
        int64_t now = nanoseconds();
        course->times[number] += now - last;
        last = now;
    }
    course->first = first;
    course->end = end;
    course->harmless = harmless;
    return stop;
}

uint64_t gradkiln_follow(struct course *course, run_function *run, struct pool *pool, void *scratch) {
    struct runner runner = {course, run, pool, scratch};
    return course->times ? follow_timed(&runner) : follow(&runner);
}

static uint64_t follow_on(struct pool *pool, void *argument) {
    const struct runner *runner = argument;
    return gradkiln_follow(runner->course, gradkiln_run, pool, runner->scratch);
}

/* The threads are borrowed once, when the first step has use for them. */
uint64_t gradkiln_follow_in_team(struct course *course, struct team *team, void *scratch) {
    struct runner alone = {.course = course, .scratch = scratch};
    uint64_t stop = follow(&alone);
    return stop == NEEDS_THREADS ? gradkiln_borrow(team, follow_on, &alone) : stop;
}
