/* All that the runtime knows about one exported program. tables.py fills it in, by the names of these members. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "model.h"
#include "pool.h"
#include "sealed.h"

/* Where an input of an entry point's graph lies. */
struct binding {
    bool is_argument;
    size_t position; /* the argument's number, or else an offset into the weights */
};

/* The code of an entry point for one target. */
struct program {
    size_t step_count;
    const struct step *steps;
    const char *const *failures; /* for each step that is a check, a format that takes its value as a long long */
};

struct entry {
    model_entry description;
    size_t binding_count;
    const struct binding *bindings;
    const struct program *programs; /* one for each target */
};

/* A tensor of the state. */
struct block {
    model_tensor description;
    size_t offset; /* into the weights */
};

struct tables {
    size_t target_count;
    const char *const *targets;
    size_t entry_count;
    const struct entry *entries;
    size_t block_count;
    const struct block *blocks;
    /* The most that any entry point needs. Its bases are its bindings, its outputs and the arena. */
    size_t base_count;
    size_t arena_bytes;
    /* The state is the end of the weights, and all the data of a saved state. */
    struct sealed weights;
    struct sealed saved_state;
};
