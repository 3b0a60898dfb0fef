/* Checks of the buffers that a caller gives. One that returns false has said why in `message`. */
#pragma once

#include "areas.h"
#include "shapes.h"

/* What the caller gave for the inputs or the outputs, and what the entry point takes. */
struct arguments {
    const char *kind;
    const model_buffer *buffers;
    size_t buffer_count;
    const model_tensor *tensors;
    const size_t *bytes; /* of each tensor, at the sizes of this call */
    size_t tensor_count;
};

bool check_buffer(char *message, const model_tensor *tensor, size_t needed, const void *data, size_t bytes);

/* Checks the number and the sizes of a call's buffers, and that none which is written overlaps another. */
bool check_call(char *message, const char *entry, const struct arguments *in, const struct arguments *out);

/* Checks that no buffer lies in one of so many areas, whose memory the call may replace. */
bool check_outside(char *message, const struct arguments *given, const struct area *areas, size_t count);
