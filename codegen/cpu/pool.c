/* The thread pool, and the loop over a program's steps. It needs only pthreads.
 *
 * The calling thread runs the steps in order. For a parallel step it publishes a job under a new epoch, and every
 * thread claims its own part by advancing that part's claim to the epoch. The caller also claims whatever is still
 * free, so a sleeping or descheduled worker delays nothing. A successful claim proves that the job is still open.
 * Cores differ in speed, so the end of a long part is cut into pieces, which a thread that is done early may take.
 * A caller that finds the pool busy runs its program alone. A team does the same on threads that OpenMP lends it.
 */
#include "pool.h"
#include "team.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_acle.h>
#endif

enum {
    TURNS_PER_YIELD = 256,
    /* Long enough to span the Python between two steps of a training loop. */
    TURNS_BEFORE_SLEEP = 16384,
    /* A piece is a sixteenth of a part. Each may pack a panel again, so a part has few, and a short part none. */
    SHARES_OF_A_PART = 16,
    MOST_PIECES = 4,
    /* A part gets a piece for so many of the smallest parts that are worth making. */
    LEAST_PARTS_PER_PIECE = 8
};

static inline uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

static inline pthread_mutex_t *mutex_of(struct pool *pool) { return (pthread_mutex_t *)pool->mutex; }

static inline pthread_cond_t *condition_of(struct pool *pool) { return (pthread_cond_t *)pool->condition; }

/* One turn of a waiting loop. Now and then it gives way, in case the awaited thread needs this core. */
static inline void spin(uint64_t turn) {
#ifdef __x86_64__
    _mm_pause();
#else
    __isb(15);
#endif
    if (turn % TURNS_PER_YIELD == TURNS_PER_YIELD - 1) sched_yield();
}

static void wake_workers(struct pool *pool) {
    pthread_mutex_lock(mutex_of(pool));
    pthread_cond_broadcast(condition_of(pool));
    pthread_mutex_unlock(mutex_of(pool));
}

/* Blocks, unless there is a job after the epoch `seen`. Returns false if the pool is stopping.
 * A worker counts itself and then reads the epoch, and share_step() does the reverse, so one always sees the other. */
static bool sleep_until_woken(struct pool *pool, uint64_t seen) {
    pthread_mutex_lock(mutex_of(pool));
    atomic_fetch_add(&pool->sleepers, 1);
    bool has_job = atomic_load(&pool->epoch) != seen;
    bool is_stopping = atomic_load(&pool->is_stopping);
    if (!has_job && !is_stopping) pthread_cond_wait(condition_of(pool), mutex_of(pool));
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(mutex_of(pool));
    return !is_stopping;
}

/* Runs the shares of a part from `first` up to `end`. */
static void run_shares(struct pool *pool, uint64_t part, uint64_t first, uint64_t end, void *scratch) {
    const struct step *step = pool->step;
    uint64_t shares = smaller(step->parts, pool->threads) * SHARES_OF_A_PART, before = part * SHARES_OF_A_PART;
    uint64_t first_task = step->tasks * (before + first) / shares, end_task = step->tasks * (before + end) / shares;
    if (first_task < end_task) step->kernel(pool->bases, step->references, first_task, end_task, scratch);
}

/* Runs pieces of a part until none is left. Returns whether it got any. */
static bool take_pieces(struct pool *pool, uint64_t part, void *scratch) {
    _Atomic uint64_t *pieces = &pool->members[part].pieces;
    for (bool got_any = false;;) {
        uint64_t left = atomic_load(pieces);
        if (!left) return got_any;
        if (!atomic_compare_exchange_strong(pieces, &left, left - 1)) continue;
        run_shares(pool, part, SHARES_OF_A_PART - left, SHARES_OF_A_PART - left + 1, scratch);
        got_any = true;
    }
}

/* Runs one part of the job of `epoch`, unless another thread has claimed it. */
static void take_part(struct pool *pool, uint64_t number, uint64_t epoch, void *scratch) {
    uint64_t previous = epoch - 1;
    if (!atomic_compare_exchange_strong_explicit(&pool->members[number].claim, &previous, epoch, memory_order_acq_rel,
                                                 memory_order_acquire))
        return;
    uint64_t threads = pool->threads, parts = pool->step->parts;
    uint64_t pieces = smaller(parts / threads / LEAST_PARTS_PER_PIECE, MOST_PIECES);
    if (pieces) atomic_store(&pool->members[number].pieces, pieces);
    if (number < parts) run_shares(pool, number, 0, SHARES_OF_A_PART - pieces, scratch);
    /* The job stays open until this part is counted. The search ends at the first other part that needs no help. */
    for (uint64_t ahead = 0; pieces && ahead < threads; ahead++)
        if (!take_pieces(pool, (number + ahead) % threads, scratch) && ahead) break;
    atomic_fetch_add_explicit(&pool->parts_done, 1, memory_order_acq_rel);
}

static void *work(void *argument) {
    const struct member *self = argument;
    struct pool *pool = self->pool;
    uint64_t seen = 0, turn = 0;
    while (true) {
        uint64_t epoch = atomic_load_explicit(&pool->epoch, memory_order_acquire);
        if (epoch != seen) {
            take_part(pool, self->number, epoch, self->scratch);
            seen = epoch;
            turn = 0;
        } else if (turn < TURNS_BEFORE_SLEEP) {
            spin(turn++);
        } else if (sleep_until_woken(pool, seen)) {
            turn = 0;
        } else {
            return NULL;
        }
    }
}

/* Runs one step on all threads, and returns when every part is done. */
static void share_step(struct pool *pool, const struct step *step, void *const *bases, void *scratch) {
    uint64_t threads = pool->threads;
    pool->step = step;
    pool->bases = bases;
    uint64_t epoch = atomic_fetch_add(&pool->epoch, 1) + 1;
    if (atomic_load(&pool->sleepers)) wake_workers(pool);
    for (uint64_t number = 0; number < threads; number++) take_part(pool, number, epoch, scratch);
    uint64_t all_done = epoch * threads;
    for (uint64_t turn = 0; atomic_load_explicit(&pool->parts_done, memory_order_acquire) != all_done; turn++)
        spin(turn);
}

/* Without a pool, the caller does all the work. */
static uint64_t run_steps(struct pool *pool, const struct step *steps, uint64_t count, void *const *bases,
                          void *scratch) {
    for (uint64_t number = 0; number < count; number++) {
        const struct step *step = &steps[number];
        if (pool && step->parts > 1) {
            share_step(pool, step, bases, scratch);
        } else if (step->kernel(bases, step->references, 0, step->tasks, scratch)) {
            return number + 1;
        }
    }
    return 0;
}

uint64_t gradkiln_run(struct pool *pool, const struct step *steps, uint64_t count, void *const *bases, void *scratch) {
    bool owns_pool = !atomic_exchange_explicit(&pool->is_busy, 1, memory_order_acquire);
    uint64_t failed = run_steps(owns_pool && pool->threads > 1 ? pool : NULL, steps, count, bases, scratch);
    if (owns_pool) atomic_store_explicit(&pool->is_busy, 0, memory_order_release);
    return failed;
}

void gradkiln_start(struct pool *pool, uint64_t threads, char *scratch, uint64_t scratch_bytes) {
    pthread_mutex_init(mutex_of(pool), NULL);
    pthread_cond_init(condition_of(pool), NULL);
    uint64_t started = 1;
    for (; started < threads; started++) {
        struct member *member = &pool->members[started];
        member->pool = pool;
        member->number = started;
        member->scratch = scratch + (started - 1) * scratch_bytes;
        if (pthread_create(&member->thread, NULL, work, member)) break;
    }
    pool->threads = started;
}

void gradkiln_stop(struct pool *pool) {
    atomic_store(&pool->is_stopping, 1);
    wake_workers(pool);
    for (uint64_t number = 1; number < pool->threads; number++) pthread_join(pool->members[number].thread, NULL);
}

/* A call on a team, as each of its threads gets it. */
struct region {
    struct team *team;
    borrower_function *borrower;
    void *argument;
    uint64_t result;
    _Atomic uint64_t is_over;
};

/* Thread 0 is the caller. The others are workers until it is done, and then go back to OpenMP. */
static void join_region(void *argument) {
    struct region *region = argument;
    struct pool *pool = region->team->pool;
    uint64_t number = (uint64_t)region->team->thread_number(), seen = 0;
    if (number == 0) {
        region->result = region->borrower(pool, region->argument);
        atomic_store_explicit(&region->is_over, 1, memory_order_release);
    }
    for (uint64_t turn = 0; !atomic_load_explicit(&region->is_over, memory_order_acquire); turn++) {
        uint64_t epoch = atomic_load_explicit(&pool->epoch, memory_order_acquire);
        if (epoch == seen) {
            spin(turn);
        } else {
            take_part(pool, number, epoch, pool->members[number].scratch);
            seen = epoch;
            turn = 0;
        }
    }
}

uint64_t gradkiln_borrow(struct team *team, borrower_function *borrower, void *argument) {
    if (team->pool->threads == 1 || atomic_exchange_explicit(&team->is_busy, 1, memory_order_acquire))
        return borrower(NULL, argument);
    struct region region = {.team = team, .borrower = borrower, .argument = argument};
    team->parallel(join_region, &region, (unsigned)team->pool->threads, 0);
    atomic_store_explicit(&team->is_busy, 0, memory_order_release);
    return region.result;
}

/* The arguments of run_steps(). */
struct run {
    const struct step *steps;
    uint64_t count;
    void *const *bases;
    void *scratch;
};

static uint64_t run_on(struct pool *pool, void *argument) {
    const struct run *run = argument;
    return run_steps(pool, run->steps, run->count, run->bases, run->scratch);
}

uint64_t gradkiln_run_in_team(struct team *team, const struct step *steps, uint64_t count, void *const *bases,
                              void *scratch) {
    bool is_parallel = false;
    for (uint64_t number = 0; number < count && !is_parallel; number++) is_parallel = steps[number].parts > 1;
    struct run run = {steps, count, bases, scratch};
    return is_parallel ? gradkiln_borrow(team, run_on, &run) : run_on(NULL, &run);
}
