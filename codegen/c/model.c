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

#include "processor.h"
#include "tables.h"

extern const struct tables tables;

enum { MESSAGE_BYTES = 1024 };

/* It is the start of one mapping, which also holds all that it points to but the weights. */
struct model_instance {
    size_t mapped_bytes;
    size_t target;
    char *weights;
    void **bases;
    char *scratch; /* the calling thread's */
    char *arena;
    struct pool *pool;
    char message[MESSAGE_BYTES]; /* about the last call, or empty */
};

/* What the caller gave for the inputs or the outputs, and what the entry point takes. */
struct arguments {
    const char *kind;
    const model_buffer *buffers;
    size_t buffer_count;
    const model_tensor *tensors;
    size_t tensor_count;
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

const model_tensor *model_state_at(size_t index) {
    return index < tables.block_count ? &tables.blocks[index].description : NULL;
}

/* Returns the number of the widest target that this processor runs, or -1. The widest is the last. */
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

static size_t state_bytes(void) { return tables.saved_state.file_bytes - tables.saved_state.header_bytes; }

static size_t state_offset(void) { return tables.weights.file_bytes - state_bytes(); }

static int usable_cores(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

/* The mapping is private, so each page of state is copied as it is first written. */
static bool make_state_writable(char *weights) {
    size_t first_page = state_offset() - state_offset() % (size_t)sysconf(_SC_PAGESIZE);
    return mprotect(weights + first_page, tables.weights.file_bytes - first_page, PROT_READ | PROT_WRITE) == 0;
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
    size_t scratch = reserve(&size, SCRATCH_BYTES);
    size_t arena = reserve(&size, tables.arena_bytes);
    size_t pool = reserve(&size, sizeof(struct pool) + threads * sizeof(struct member));
    size_t workers_scratch = reserve(&size, (threads - 1) * SCRATCH_BYTES);
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    madvise(memory, size, MADV_HUGEPAGE);

    model_instance *instance = (model_instance *)memory;
    instance->mapped_bytes = size;
    instance->target = target;
    instance->weights = weights;
    instance->bases = (void **)(memory + bases);
    instance->scratch = memory + scratch;
    instance->arena = memory + arena;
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
    munmap(weights, tables.weights.file_bytes);
    return MODEL_ERROR_MEMORY;
}

void model_destroy(model_instance *instance) {
    if (!instance) return;
    gradkiln_stop(instance->pool);
    munmap(instance->weights, tables.weights.file_bytes);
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

static const struct entry *find_entry(char *message, const char *name) {
    if (!name && tables.entry_count == 1) return &tables.entries[0];
    for (size_t i = tables.entry_count; name && i > 0; i--)
        if (!strcmp(name, tables.entries[i - 1].description.name)) return &tables.entries[i - 1];
    report_unknown(message, "entry point", name);
    return NULL;
}

static const struct block *find_block(char *message, const char *name) {
    for (size_t i = tables.block_count; name && i > 0; i--)
        if (!strcmp(name, tables.blocks[i - 1].description.name)) return &tables.blocks[i - 1];
    report_unknown(message, "unfrozen state", name);
    return NULL;
}

static bool check_buffer(char *message, const model_tensor *tensor, const void *data, size_t bytes) {
    if (bytes != tensor->bytes) {
        snprintf(message, MESSAGE_BYTES, "'%s' takes %zu bytes, but got %zu", tensor->name, tensor->bytes, bytes);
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
    for (size_t i = 0; i < needed; i++)
        if (!check_buffer(message, &given->tensors[i], given->buffers[i].data, given->buffers[i].bytes)) return false;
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

static bool check_call(char *message, const char *entry, const struct arguments *in, const struct arguments *out) {
    return check_buffers(message, entry, in) && check_buffers(message, entry, out) &&
           check_apart(message, out, out) && check_apart(message, out, in) && check_apart(message, in, in);
}

/* Running */

static void set_bases(model_instance *instance, const struct entry *entry, const model_buffer *inputs,
                      const model_buffer *outputs) {
    void **base = instance->bases;
    for (size_t i = 0; i < entry->binding_count; i++) {
        const struct binding *binding = &entry->bindings[i];
        *base++ = binding->is_argument ? inputs[binding->position].data : instance->weights + binding->position;
    }
    for (size_t i = 0; i < entry->description.output_count; i++) *base++ = outputs[i].data;
    *base = instance->arena;
}

int model_run(model_instance *instance, const char *name, const model_buffer *inputs, size_t input_count,
              const model_buffer *outputs, size_t output_count) {
    if (!begin_call(instance)) return MODEL_ERROR_ARGUMENT;
    const struct entry *entry = find_entry(instance->message, name);
    if (!entry) return MODEL_ERROR_ARGUMENT;
    const model_entry *takes = &entry->description;
    struct arguments in = {"inputs", inputs, input_count, takes->inputs, takes->input_count};
    struct arguments out = {"outputs", outputs, output_count, takes->outputs, takes->output_count};
    if (!check_call(instance->message, takes->name, &in, &out)) return MODEL_ERROR_ARGUMENT;

    set_bases(instance, entry, inputs, outputs);
    const struct program *program = &entry->programs[instance->target];
    uint64_t failed =
        gradkiln_run(instance->pool, program->steps, program->step_count, instance->bases, instance->scratch);
    if (!failed) return MODEL_OK;
    snprintf(instance->message, MESSAGE_BYTES, program->failures[failed - 1], *(long long *)instance->scratch);
    return MODEL_ERROR_FAILED;
}

/* State */

/* Returns the instance's memory for a tensor of the state, if the caller's buffer fits that. */
static char *find_state(model_instance *instance, const char *name, const void *data, size_t bytes) {
    if (!begin_call(instance)) return NULL;
    const struct block *block = find_block(instance->message, name);
    if (!block || !check_buffer(instance->message, &block->description, data, bytes)) return NULL;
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
    return save_sealed(&tables.saved_state, instance->weights + state_offset(), path);
}

int model_load_state(model_instance *instance, const char *path) {
    if (!begin_call(instance)) return MODEL_ERROR_ARGUMENT;
    char *saved;
    int status = map_sealed(&tables.saved_state, ANY_DATA, path, &saved);
    if (status != MODEL_OK) return status;
    memmove(instance->weights + state_offset(), saved + tables.saved_state.header_bytes, state_bytes());
    munmap(saved, tables.saved_state.file_bytes);
    return MODEL_OK;
}
