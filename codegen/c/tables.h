/* All that the runtime knows about one exported program. tables.py fills it in, by the names of these members. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "flow.h"
#include "model.h"
#include "sealed.h"

/* Where an input of an entry point's graph lies. */
struct binding {
    bool is_argument;
    size_t position; /* the argument's number, or else an offset into the weights */
};

/* What to say when a step's check fails: a format that takes its value and then `limit`, a size, as long longs. */
struct failure {
    const char *format;
    int64_t limit;
};

/* The code of an entry point for one target. Without instructions, the steps in `sizes` run as they are. */
struct program {
    struct size_program sizes;
    const char *const *messages;    /* those of the size program, as formats that take the operand that failed */
    const struct failure *failures; /* one for each step */
    size_t command_count;           /* without any, each step runs once, in order */
    const struct command *commands;
    size_t base_count; /* with those that the commands add */
};

/* An input or an output. */
struct port {
    size_t element_bytes;
    size_t rank;
    const int64_t *sizes; /* in the sense of sizes.h */
    uint64_t from_data;   /* a bit for each axis whose size only running the call tells */
};

struct axis {
    model_axis description;
    /* How messages speak of it, and of its range to a caller who is above that or otherwise outside it. */
    const char *subject;
    const char *if_above;
    const char *if_other;
};

/* Where a call finds a symbol: the size of one of the `axes` is `step * symbol + constant`. */
struct source {
    size_t axis;
    int64_t constant;
};

struct entry {
    model_entry description;
    size_t binding_count;
    const struct binding *bindings;
    const struct program *programs; /* one for each target */
    const struct port *ports;       /* the inputs, and then the outputs */
    size_t axis_count;
    const struct axis *axes;
    size_t symbol_count;
    const struct source *sources;
    int64_t arena_bytes; /* a size */
    bool has_sizes_from_data;
};

/* A tensor of the state. */
struct block {
    model_tensor description;
    size_t offset;       /* into the mapping of the weights */
    size_t saved_offset; /* into the data of a saved state */
};

struct tables {
    size_t target_count;
    const char *const *targets;
    size_t entry_count;
    const struct entry *entries;
    size_t block_count;
    const struct block *blocks;
    /* The most that any entry point needs. Its bases are its bindings, its outputs, the arena, and those
     * that its commands add. */
    size_t base_count;
    size_t port_count;
    size_t command_count;
    /* The most that any of fixed sizes needs, and then any with a size program. */
    size_t arena_bytes;
    size_t value_count;
    size_t step_count;
    size_t reference_count;
    /* The state is the end of the weights' mapping. Unless that has zeros after the file, it lies as when it is saved. */
    size_t state_offset;
    struct sealed weights;
    struct sealed saved_state;
};
