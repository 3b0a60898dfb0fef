/* What the shapes of a call's inputs make of an entry point. runtime/artifact/shapes.py does the same for Python. */
#pragma once

#include "tables.h"

enum { MESSAGE_BYTES = 1024 };

/* An entry point at some sizes. Each array has room for any entry point. */
struct fit {
    const struct entry *entry; /* null while the rest means nothing */
    int64_t *values;           /* those of its size program */
    struct step *steps;        /* only if it has symbols */
    struct reference *references;
    size_t *bytes; /* of each input, and then of each output */
    size_t arena_bytes;
};

/* Fits an entry point without symbols, which cannot fail. */
void fit_static(struct fit *fit, const struct entry *entry);

/* Fits any entry point's code for `target` to inputs of these shapes, or says in `message` why it cannot be. */
bool fit_shapes(struct fit *fit, const struct entry *entry, size_t target, const model_shape *shapes, size_t count,
                char *message);

/* Gives the shape of a tensor of the fitted entry point. The inputs are numbered first, and then the outputs. */
void fitted_shape(const struct fit *fit, size_t tensor, model_shape *shape);

/* Returns the number that a size of the fitted entry point stands for. */
int64_t fitted_size(const struct fit *fit, int64_t size);
