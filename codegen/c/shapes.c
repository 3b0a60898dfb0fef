/* A caller's size is compared with its range before any arithmetic. All that follows from it comes from the size
 * program, which fails where a tensor would be too large, so nothing here can overflow. */
#include "shapes.h"

#include <stdio.h>
#include <string.h>

int64_t fitted_size(const struct fit *fit, int64_t size) { return size < 0 ? fit->values[~size] : size; }

static size_t length_of(const struct fit *fit, const struct port *port, size_t axis) {
    return (size_t)fitted_size(fit, port->sizes[axis]);
}

size_t fitted_shape(const struct fit *fit, size_t tensor, bool has_run, model_shape *shape) {
    const struct port *port = &fit->entry->ports[tensor];
    size_t bytes = port->element_bytes;
    if (shape) shape->rank = port->rank;
    for (size_t axis = 0; axis < port->rank; axis++) {
        bool is_known = has_run || !(port->from_data >> axis & 1);
        size_t length = is_known ? length_of(fit, port, axis) : 0;
        bytes *= length;
        if (shape) shape->sizes[axis] = is_known ? length : MODEL_FROM_DATA;
    }
    return bytes;
}

/* Fills in what follows from the values. */
static void finish(struct fit *fit, const struct entry *entry) {
    fit->entry = entry;
    for (size_t i = 0; i < entry->description.input_count + entry->description.output_count; i++)
        fit->bytes[i] = fitted_shape(fit, i, false, NULL);
    fit->arena_bytes = (size_t)fitted_size(fit, entry->arena_bytes);
}

static bool check_ranks(const model_entry *takes, const model_shape *shapes, size_t count, char *message) {
    size_t needed = takes->input_count, found = shapes ? count : 0;
    if (found != needed || count != needed) {
        snprintf(message, MESSAGE_BYTES, "'%s' takes %zu shapes, but got %zu", takes->name, needed, found);
        return false;
    }
    for (size_t i = 0; i < needed; i++) {
        const model_tensor *input = &takes->inputs[i];
        if (shapes[i].rank == input->rank) continue;
        snprintf(message, MESSAGE_BYTES, "'%s' has rank %zu, but got %zu", input->name, input->rank, shapes[i].rank);
        return false;
    }
    return true;
}

static bool check_range(const struct axis *axis, size_t length, char *message) {
    const model_axis *range = &axis->description;
    if (range->min <= length && length <= range->max && (length - range->min) % range->step == 0) return true;
    const char *expected = length > range->max ? axis->if_above : axis->if_other;
    snprintf(message, MESSAGE_BYTES, "expected %s to be %s, but it is %zu", axis->subject, expected, length);
    return false;
}

static size_t given_length(const model_shape *shapes, const struct axis *axis) {
    return shapes[axis->description.tensor].sizes[axis->description.axis];
}

/* Ends a message with the axes that give the symbols. */
static void add_sources(const struct entry *entry, const model_shape *shapes, char *message) {
    for (size_t i = 0; i < entry->symbol_count; i++) {
        const struct axis *axis = &entry->axes[entry->sources[i].axis];
        size_t used = strlen(message);
        snprintf(message + used, MESSAGE_BYTES - used, ", %s%s = %zu", i ? "" : "with ", axis->subject,
                 given_length(shapes, axis));
    }
}

void report_size(const struct fit *fit, const struct program *program, uint64_t instruction, char *message) {
    const char *format = program->messages[program->sizes.instructions[instruction].message];
    snprintf(message, MESSAGE_BYTES, format, (long long)fit->values[program->sizes.symbol_count + instruction]);
}

/* Runs the size program, unless the last call had the same symbols. */
static bool evaluate(struct fit *fit, const struct entry *entry, const struct program *program,
                     const model_shape *shapes, char *message) {
    bool is_fitted = fit->entry == entry;
    fit->entry = NULL;
    for (size_t i = 0; i < entry->symbol_count; i++) {
        const struct axis *axis = &entry->axes[entry->sources[i].axis];
        size_t length = given_length(shapes, axis);
        if (!check_range(axis, length, message)) return false;
        int64_t symbol = ((int64_t)length - entry->sources[i].constant) / (int64_t)axis->description.step;
        is_fitted = is_fitted && fit->values[i] == symbol;
        fit->values[i] = symbol;
    }
    uint64_t failed = 0;
    if (!is_fitted && program->sizes.instruction_count > 0)
        failed = gradkiln_evaluate_sizes(&program->sizes, fit->values, fit->steps, fit->references);
    if (failed) {
        report_size(fit, program, failed - 1, message);
        add_sources(entry, shapes, message);
        return false;
    }
    finish(fit, entry);
    return true;
}

bool fit_static(struct fit *fit, const struct entry *entry, size_t target, char *message) {
    return fit->entry == entry || evaluate(fit, entry, &entry->programs[target], NULL, message);
}

static void report_disagreement(const struct entry *entry, const model_shape *shapes, size_t input, size_t axis,
                                size_t needed, char *message) {
    size_t length = shapes[input].sizes[axis];
    const char *name = entry->description.inputs[input].name;
    snprintf(message, MESSAGE_BYTES, "expected %s.shape[%zu] to be %zu, but it is %zu", name, axis, needed, length);
    for (size_t i = 0; i < entry->axis_count; i++) {
        const model_axis *varying = &entry->axes[i].description;
        if (varying->is_output || varying->tensor != input || varying->axis != axis) continue;
        snprintf(message, MESSAGE_BYTES, "expected %s to be %zu, but it is %zu", entry->axes[i].subject, needed, length);
        add_sources(entry, shapes, message);
    }
}

bool fit_shapes(struct fit *fit, const struct entry *entry, size_t target, const model_shape *shapes, size_t count,
                char *message) {
    if (!check_ranks(&entry->description, shapes, count, message)) return false;
    if (!evaluate(fit, entry, &entry->programs[target], shapes, message)) return false;
    for (size_t input = 0; input < count; input++) {
        for (size_t axis = 0; axis < shapes[input].rank; axis++) {
            size_t needed = length_of(fit, &entry->ports[input], axis);
            if (shapes[input].sizes[axis] == needed) continue;
            report_disagreement(entry, shapes, input, axis, needed, message);
            return false;
        }
    }
    return true;
}
