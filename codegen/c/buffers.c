#include "buffers.h"

#include <stdint.h>
#include <stdio.h>

bool check_buffer(char *message, const model_tensor *tensor, size_t needed, const void *data, size_t bytes) {
    if (bytes != needed) {
        snprintf(message, MESSAGE_BYTES, "'%s' takes %zu bytes, but got %zu", tensor->name, needed, bytes);
        return false;
    }
    if (!data && bytes > 0) {
        snprintf(message, MESSAGE_BYTES, "the data of '%s' is null", tensor->name);
        return false;
    }
    return true;
}

static bool check_buffers(char *message, const char *entry, const struct arguments *given) {
    size_t needed = given->tensor_count, found = given->buffers ? given->buffer_count : 0;
    if (found != needed || given->buffer_count != needed) {
        snprintf(message, MESSAGE_BYTES, "'%s' takes %zu %s, but got %zu", entry, needed, given->kind, found);
        return false;
    }
    for (size_t i = 0; i < needed; i++) {
        const model_buffer *buffer = &given->buffers[i];
        if (!check_buffer(message, &given->tensors[i], given->bytes[i], buffer->data, buffer->bytes)) return false;
    }
    return true;
}

static inline bool overlap(const model_buffer *a, const model_buffer *b) {
    uintptr_t a_start = (uintptr_t)a->data, b_start = (uintptr_t)b->data;
    return a->bytes > 0 && b->bytes > 0 && a_start < b_start + b->bytes && b_start < a_start + a->bytes;
}

/* Checks that no written buffer among `writers` overlaps another among `others`. */
static bool check_apart(char *message, const struct arguments *writers, const struct arguments *others) {
    for (size_t i = 0; i < writers->tensor_count; i++) {
        if (!writers->tensors[i].written) continue;
        for (size_t j = 0; j < others->tensor_count; j++) {
            bool is_itself = writers == others && i == j;
            if (is_itself || !overlap(&writers->buffers[i], &others->buffers[j])) continue;
            snprintf(message, MESSAGE_BYTES, "'%s' is written, and must not overlap '%s'", writers->tensors[i].name,
                     others->tensors[j].name);
            return false;
        }
    }
    return true;
}

bool check_call(char *message, const char *entry, const struct arguments *in, const struct arguments *out) {
    return check_buffers(message, entry, in) && check_buffers(message, entry, out) &&
           check_apart(message, out, out) && check_apart(message, out, in) && check_apart(message, in, in);
}

bool check_outside(char *message, const struct arguments *given, const struct area *areas, size_t count) {
    for (size_t i = 0; i < given->tensor_count; i++) {
        for (size_t j = 0; j < count; j++) {
            model_buffer held = {areas[j].memory, areas[j].bytes};
            if (!overlap(&given->buffers[i], &held)) continue;
            snprintf(message, MESSAGE_BYTES, "'%s' lies in an earlier output that the instance holds; copy it",
                     given->tensors[i].name);
            return false;
        }
    }
    return true;
}
