/* The functions of the public header, header.h.in. Here it is "model.h", and exporting replaces the prefix `model`.
 * ALIGNMENT, MAX_THREADS and SCRATCH_BYTES come from runtime.py.
 */
#define _GNU_SOURCE
#include "model.h"

#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "buffers.h"
#include "processor.h"
#include "shapes.h"

extern const struct tables tables;

/* It is the start of one mapping, which also holds all that it points to but the weights and the areas' memory. */
struct model_instance {
    size_t mapped_bytes;
    size_t target;
    char *weights;
    void **bases;
    char *scratch; /* the calling thread's */
    struct area arena;
    struct area *areas; /* one for each base, for the segments and the outputs that are sized by the data */
    int64_t *counters;
    struct pool *pool;
    struct fit fit;              /* of the last call */
    bool has_run;                /* whether that was a run, and succeeded */
    char message[MESSAGE_BYTES]; /* about the last call, or empty */
};

/* Descriptions */

/* In the order of the statuses. */
static const char *const explanations[] = {
    "success",
    "an argument is null, unknown, of the wrong size or out of range",
    "a file cannot be read or written; errno says why",
    "the file is truncated or altered, or was not made for this library",
    "this processor runs none of the library's targets; compile the model again with --target",
    "there is not enough memory",
    "a check in the model failed, such as that of an index",
};

const char *model_message(const model_instance *instance, int status) {
    if (instance && status != MODEL_OK && instance->message[0]) return instance->message;
    if (status < 0 || (size_t)status >= sizeof explanations / sizeof *explanations) return "an unknown status";
    return explanations[status];
}

const model_entry *model_entry_at(size_t index) {
    return index < tables.entry_count ? &tables.entries[index].description : NULL;
}

static const struct entry *entry_named(const char *name) {
    if (!name) return tables.entry_count == 1 ? &tables.entries[0] : NULL;
    for (size_t i = tables.entry_count; i > 0; i--)
        if (!strcmp(name, tables.entries[i - 1].description.name)) return &tables.entries[i - 1];
    return NULL;
}

const model_axis *model_axis_at(const char *name, size_t index) {
    const struct entry *entry = entry_named(name);
    return entry && index < entry->axis_count ? &entry->axes[index].description : NULL;
}

const model_tensor *model_state_at(size_t index) {
    return index < tables.block_count ? &tables.blocks[index].description : NULL;
}

/* Returns the number of the best target that this processor runs, or -1. The best is the last. */
static int choose_target(void) {
    int target = (int)tables.target_count - 1;
    while (target >= 0 && !processor_runs(tables.targets[target])) target--;
    return target;
}

const char *model_target(void) {
    int target = choose_target();
    return target < 0 ? NULL : tables.targets[target];
}

/* Instances */

static int usable_cores(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

/* The mapping is private, so each page of state is copied as it is first written. */
static bool make_state_writable(char *weights) {
    size_t first_page = tables.state_offset - tables.state_offset % (size_t)sysconf(_SC_PAGESIZE);
    return mprotect(weights + first_page, tables.weights.mapped_bytes - first_page, PROT_READ | PROT_WRITE) == 0;
}

/* Adds an aligned area to a mapping of `*size` bytes, and returns its offset. */
static size_t reserve(size_t *size, size_t bytes) {
    size_t offset = (*size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    *size = offset + bytes;
    return offset;
}

/* Maps an instance and starts its threads, or returns NULL. */
static model_instance *new_instance(char *weights, size_t target, size_t threads) {
    size_t size = sizeof(model_instance);
    size_t bases = reserve(&size, tables.base_count * sizeof(void *));
    size_t areas = reserve(&size, tables.base_count * sizeof(struct area));
    size_t counters = reserve(&size, tables.command_count * sizeof(int64_t));
    size_t scratch = reserve(&size, SCRATCH_BYTES);
    size_t values = reserve(&size, tables.value_count * sizeof(int64_t));
    size_t steps = reserve(&size, tables.step_count * sizeof(struct step));
    size_t references = reserve(&size, tables.reference_count * sizeof(struct reference));
    size_t bytes = reserve(&size, tables.port_count * sizeof(size_t));
    size_t pool = reserve(&size, sizeof(struct pool) + threads * sizeof(struct member));
    size_t workers_scratch = reserve(&size, (threads - 1) * SCRATCH_BYTES);
    char *memory = map_memory(size);
    if (!memory) return NULL;
    model_instance *instance = (model_instance *)memory;
    if (!grow_area(&instance->arena, tables.arena_bytes, 0)) {
        munmap(memory, size);
        return NULL;
    }

    instance->mapped_bytes = size;
    instance->target = target;
    instance->weights = weights;
    instance->bases = (void **)(memory + bases);
    instance->areas = (struct area *)(memory + areas);
    instance->counters = (int64_t *)(memory + counters);
    instance->scratch = memory + scratch;
    instance->fit.values = (int64_t *)(memory + values);
    instance->fit.steps = (struct step *)(memory + steps);
    instance->fit.references = (struct reference *)(memory + references);
    instance->fit.bytes = (size_t *)(memory + bytes);
    instance->pool = (struct pool *)(memory + pool);
    gradkiln_start(instance->pool, threads, memory + workers_scratch, SCRATCH_BYTES);
    return instance;
}

int model_create(const char *path, int threads, model_instance **instance) {
    if (!instance) return MODEL_ERROR_ARGUMENT;
    *instance = NULL;
    if (threads < 0 || threads > MAX_THREADS) return MODEL_ERROR_ARGUMENT;
    int target = choose_target();
    if (target < 0) return MODEL_ERROR_PROCESSOR;
    char *weights;
    int status = map_sealed(&tables.weights, SAME_DATA, path, &weights);
    if (status != MODEL_OK) return status;
    if (threads == 0) threads = usable_cores();
    if (make_state_writable(weights)) *instance = new_instance(weights, (size_t)target, (size_t)threads);
    if (*instance) return MODEL_OK;
    munmap(weights, tables.weights.mapped_bytes);
    return MODEL_ERROR_MEMORY;
}

void model_destroy(model_instance *instance) {
    if (!instance) return;
    gradkiln_stop(instance->pool);
    munmap(instance->weights, tables.weights.mapped_bytes);
    release_area(&instance->arena);
    for (size_t i = 0; i < tables.base_count; i++) release_area(&instance->areas[i]);
    munmap(instance, instance->mapped_bytes);
}

/* Checks of arguments. One that returns false or NULL has said why in `message`. */

/* Begins a call: returns whether there is an instance, and forgets its last message. */
static bool begin_call(model_instance *instance) {
    if (instance) instance->message[0] = '\0';
    return instance != NULL;
}

static void report_unknown(char *message, const char *what, const char *name) {
    if (name)
        snprintf(message, MESSAGE_BYTES, "there is no %s '%s'", what, name);
    else
        snprintf(message, MESSAGE_BYTES, "the name of the %s is null", what);
}

/* Begins a call of an entry point. */
static const struct entry *find_entry(model_instance *instance, const char *name) {
    if (!begin_call(instance)) return NULL;
    instance->has_run = false;
    const struct entry *entry = entry_named(name);
    if (!entry) report_unknown(instance->message, "entry point", name);
    return entry;
}

/* Begins a call of an entry point on inputs of these shapes, to which it fits the instance. */
static bool begin_shaped(model_instance *instance, const char *name, const model_shape *shapes, size_t count) {
    const struct entry *entry = find_entry(instance, name);
    return entry && fit_shapes(&instance->fit, entry, instance->target, shapes, count, instance->message);
}

static const struct block *find_block(char *message, const char *name) {
    for (size_t i = tables.block_count; name && i > 0; i--)
        if (!strcmp(name, tables.blocks[i - 1].description.name)) return &tables.blocks[i - 1];
    report_unknown(message, "unfrozen state", name);
    return NULL;
}

/* Running */

static void set_bases(model_instance *instance, const struct program *program, const model_buffer *inputs,
                      const model_buffer *outputs) {
    const struct entry *entry = instance->fit.entry;
    const struct port *ports = entry->ports + entry->description.input_count;
    void **base = instance->bases;
    for (size_t i = 0; i < entry->binding_count; i++) {
        const struct binding *binding = &entry->bindings[i];
        *base++ = binding->is_argument ? inputs[binding->position].data : instance->weights + binding->position;
    }
    /* What is sized by the data gets no memory of its own while it is empty. */
    for (size_t i = 0; i < entry->description.output_count; i++)
        *base++ = ports[i].from_data ? (void *)instance->arena.memory : outputs[i].data;
    while (base < instance->bases + program->base_count) *base++ = instance->arena.memory;
}

static int make_room(model_instance *instance, struct area *area, size_t bytes, size_t spare) {
    if (grow_area(area, bytes, spare)) return MODEL_OK;
    snprintf(instance->message, MESSAGE_BYTES, "there is not enough memory for %zu bytes of temporaries", bytes);
    return MODEL_ERROR_MEMORY;
}

/* Sizes that keep growing must not allocate on each call. */
static int make_ample_room(model_instance *instance, struct area *area, size_t bytes) {
    return make_room(instance, area, bytes, area->bytes / 4);
}

static int report_check(model_instance *instance, const struct failure *failure) {
    snprintf(instance->message, MESSAGE_BYTES, failure->format, *(long long *)instance->scratch,
             (long long)fitted_size(&instance->fit, failure->limit));
    return MODEL_ERROR_FAILED;
}

/* Follows the commands of a program, and provides the memory that they ask for. It never pauses. */
static int follow_commands(model_instance *instance, const struct program *program, const struct step *steps) {
    struct fit *fit = &instance->fit;
    struct course course = {
        .end = program->command_count,
        .commands = program->commands,
        .counters = instance->counters,
        .bases = instance->bases,
        .steps = steps,
        .sizes = &program->sizes,
        .values = fit->values,
        .own_steps = fit->steps,
        .references = fit->references,
    };
    for (size_t i = 0; i < program->command_count; i++) course.counters[i] = 0;
    while (true) {
        uint64_t stop = gradkiln_follow(&course, gradkiln_run, instance->pool, instance->scratch);
        if (stop == DONE) return MODEL_OK;
        const struct command *command = &course.commands[course.next];
        if (stop == CHECK_FAILED) return report_check(instance, &program->failures[command->number]);
        if (stop == SIZE_FAILED) {
            report_size(fit, program, course.failed, instance->message);
            return MODEL_ERROR_FAILED;
        }
        struct area *area = &instance->areas[command->number];
        int status = make_ample_room(instance, area, (size_t)fitted_size(fit, command->size));
        if (status != MODEL_OK) return status;
        course.bases[command->number] = area->memory;
        course.counters[course.next] = (int64_t)area->bytes;
    }
}

static int run_program(model_instance *instance, const struct program *program) {
    const struct step *steps = program->sizes.steps;
    if (program->sizes.instruction_count > 0) steps = instance->fit.steps;
    if (program->command_count > 0) return follow_commands(instance, program, steps);
    size_t count = program->sizes.step_count;
    uint64_t failed = gradkiln_run(instance->pool, steps, count, instance->bases, instance->scratch);
    return failed ? report_check(instance, &program->failures[failed - 1]) : MODEL_OK;
}

/* Runs the entry point to which the instance has been fitted. */
static int run_fitted(model_instance *instance, const model_buffer *inputs, size_t input_count,
                      const model_buffer *outputs, size_t output_count) {
    const struct fit *fit = &instance->fit;
    const struct entry *entry = fit->entry;
    const model_entry *takes = &entry->description;
    const size_t *output_bytes = fit->bytes + takes->input_count;
    struct arguments in = {"inputs", inputs, input_count, takes->inputs, fit->bytes, takes->input_count};
    struct arguments out = {"outputs", outputs, output_count, takes->outputs, output_bytes, takes->output_count};
    if (!check_call(instance->message, takes->name, &in, &out)) return MODEL_ERROR_ARGUMENT;
    size_t replaced = entry->has_sizes_from_data ? tables.base_count : 0;
    if (!check_outside(instance->message, &in, instance->areas, replaced)) return MODEL_ERROR_ARGUMENT;
    if (!check_outside(instance->message, &out, instance->areas, replaced)) return MODEL_ERROR_ARGUMENT;
    int status = make_ample_room(instance, &instance->arena, fit->arena_bytes);
    if (status != MODEL_OK) return status;

    const struct program *program = &entry->programs[instance->target];
    set_bases(instance, program, inputs, outputs);
    status = run_program(instance, program);
    instance->has_run = status == MODEL_OK;
    return status;
}

int model_run(model_instance *instance, const char *name, const model_buffer *inputs, size_t input_count,
              const model_buffer *outputs, size_t output_count) {
    const struct entry *entry = find_entry(instance, name);
    if (!entry) return MODEL_ERROR_ARGUMENT;
    if (entry->symbol_count > 0) {
        snprintf(instance->message, MESSAGE_BYTES, "%s varies in '%s', so give the shapes to run_shaped",
                 entry->axes[0].subject, entry->description.name);
        return MODEL_ERROR_ARGUMENT;
    }
    if (!fit_static(&instance->fit, entry, instance->target, instance->message)) return MODEL_ERROR_ARGUMENT;
    return run_fitted(instance, inputs, input_count, outputs, output_count);
}

int model_run_shaped(model_instance *instance, const char *name, const model_shape *input_shapes,
                     const model_buffer *inputs, size_t input_count, const model_buffer *outputs, size_t output_count) {
    if (!begin_shaped(instance, name, input_shapes, input_count)) return MODEL_ERROR_ARGUMENT;
    return run_fitted(instance, inputs, input_count, outputs, output_count);
}

int model_output_shapes(model_instance *instance, const char *name, const model_shape *input_shapes, size_t input_count,
                        model_shape *output_shapes, size_t *output_bytes, size_t output_count) {
    if (!begin_shaped(instance, name, input_shapes, input_count)) return MODEL_ERROR_ARGUMENT;
    const model_entry *takes = &instance->fit.entry->description;
    if (output_count != takes->output_count) {
        snprintf(instance->message, MESSAGE_BYTES, "'%s' takes %zu outputs, but got %zu", takes->name,
                 takes->output_count, output_count);
        return MODEL_ERROR_ARGUMENT;
    }
    for (size_t i = 0; i < output_count; i++) {
        if (output_shapes) fitted_shape(&instance->fit, input_count + i, false, &output_shapes[i]);
        if (output_bytes) output_bytes[i] = instance->fit.bytes[input_count + i];
    }
    return MODEL_OK;
}

int model_last_output(model_instance *instance, size_t index, model_shape *shape, model_buffer *buffer) {
    if (!begin_call(instance)) return MODEL_ERROR_ARGUMENT;
    const struct entry *entry = instance->fit.entry;
    if (!instance->has_run) {
        snprintf(instance->message, MESSAGE_BYTES, "there are outputs only after a run that has succeeded");
        return MODEL_ERROR_ARGUMENT;
    }
    if (index >= entry->description.output_count) {
        snprintf(instance->message, MESSAGE_BYTES, "'%s' has no output %zu", entry->description.name, index);
        return MODEL_ERROR_ARGUMENT;
    }
    size_t bytes = fitted_shape(&instance->fit, entry->description.input_count + index, true, shape);
    if (buffer) {
        buffer->data = instance->bases[entry->binding_count + index];
        buffer->bytes = bytes;
    }
    return MODEL_OK;
}

int model_reserve(model_instance *instance, const char *name, const model_shape *input_shapes, size_t input_count) {
    if (!begin_shaped(instance, name, input_shapes, input_count)) return MODEL_ERROR_ARGUMENT;
    return make_room(instance, &instance->arena, instance->fit.arena_bytes, 0);
}

/* State */

/* Returns the instance's memory for a tensor of the state, if the caller's buffer fits that. */
static char *find_state(model_instance *instance, const char *name, const void *data, size_t bytes) {
    if (!begin_call(instance)) return NULL;
    const struct block *block = find_block(instance->message, name);
    if (!block) return NULL;
    if (!check_buffer(instance->message, &block->description, block->description.bytes, data, bytes)) return NULL;
    return instance->weights + block->offset;
}

int model_get_state(model_instance *instance, const char *name, void *data, size_t bytes) {
    const char *state = find_state(instance, name, data, bytes);
    if (!state) return MODEL_ERROR_ARGUMENT;
    memmove(data, state, bytes);
    return MODEL_OK;
}

int model_set_state(model_instance *instance, const char *name, const void *data, size_t bytes) {
    char *state = find_state(instance, name, data, bytes);
    if (!state) return MODEL_ERROR_ARGUMENT;
    memmove(state, data, bytes);
    return MODEL_OK;
}

int model_save_state(model_instance *instance, const char *path) {
    if (!begin_call(instance)) return MODEL_ERROR_ARGUMENT;
    if (tables.weights.mapped_bytes == tables.weights.file_bytes)
        return save_sealed(&tables.saved_state, instance->weights + tables.state_offset, path);
    size_t bytes = tables.saved_state.file_bytes - tables.saved_state.header_bytes;
    char *data = map_memory(bytes);
    if (!data) return MODEL_ERROR_MEMORY;
    for (size_t i = 0; i < tables.block_count; i++) {
        const struct block *block = &tables.blocks[i];
        memcpy(data + block->saved_offset, instance->weights + block->offset, block->description.bytes);
    }
    int status = save_sealed(&tables.saved_state, data, path);
    munmap(data, bytes);
    return status;
}

int model_load_state(model_instance *instance, const char *path) {
    if (!begin_call(instance)) return MODEL_ERROR_ARGUMENT;
    char *saved;
    int status = map_sealed(&tables.saved_state, ANY_DATA, path, &saved);
    if (status != MODEL_OK) return status;
    const char *data = saved + tables.saved_state.header_bytes;
    for (size_t i = 0; i < tables.block_count; i++) {
        const struct block *block = &tables.blocks[i];
        memcpy(instance->weights + block->offset, data + block->saved_offset, block->description.bytes);
    }
    munmap(saved, tables.saved_state.mapped_bytes);
    return MODEL_OK;
}
