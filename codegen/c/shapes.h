/* What the shapes of a call's inputs make of an entry point. runtime/artifact/shapes.py does the same for Python. */
#pragma once

#include "tables.h"

enum { MESSAGE_BYTES = 1024 };

/* An entry point at some sizes. Each array has room for any entry point. */
struct fit {
    const struct entry *entry; /* null while the rest means nothing */
    int64_t *values;           /* those of its size program */
    struct step *steps;        /* only if that has instructions */
    struct reference *references;
    size_t *bytes; /* of each input, and then of each output; 0 where the data decides */
    size_t arena_bytes;
};

/* Fits any entry point's code for `target` to inputs of these shapes, or says in `message` why it cannot be. */
bool fit_shapes(struct fit *fit, const struct entry *entry, size_t target, const model_shape *shapes, size_t count,
                char *message);

/* Does the same for an entry point whose inputs have fixed shapes. */
bool fit_static(struct fit *fit, const struct entry *entry, size_t target, char *message);

/* Gives the shape of a tensor of the fitted entry point, and returns its bytes. The inputs are numbered first, and then
 * the outputs. Unless the call `has_run`, a size from data is MODEL_FROM_DATA, and the bytes are 0. */
size_t fitted_shape(const struct fit *fit, size_t tensor, bool has_run, model_shape *shape);

/* Returns the number that a size of the fitted entry point stands for. */
int64_t fitted_size(const struct fit *fit, int64_t size);

/* Says in `message` why an instruction of the size program has failed. */
void report_size(const struct fit *fit, const struct program *program, uint64_t instruction, char *message);
