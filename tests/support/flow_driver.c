/* Calls the entry points of tests/aot/test_flows.py, and prints a line for each thing that it sees. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static model_instance *instance;
static int mappings;

void *__real_mmap(void *address, size_t bytes, int protection, int flags, int file, long offset);
void *__wrap_mmap(void *address, size_t bytes, int protection, int flags, int file, long offset) {
    mappings++;
    return bytes >> 34 ? (void *)-1 : __real_mmap(address, bytes, protection, flags, file, offset);
}

static int say(const char *word, int status) {
    if (status != MODEL_OK) printf("%s %d %s\n", word, status, model_message(instance, status));
    return status;
}

static void print_output(const char *word, size_t index) {
    model_shape shape;
    model_buffer buffer;
    if (say(word, model_last_output(instance, index, &shape, &buffer))) return;
    printf("%s", word);
    for (size_t axis = 0; axis < shape.rank; axis++) printf(" %zu", shape.sizes[axis]);
    printf(" :");
    for (size_t i = 0; i < buffer.bytes / 8; i++) printf(" %lld", (long long)((int64_t *)buffer.data)[i]);
    printf("\n");
}

static void generate(int64_t *prompt, size_t length, int64_t stop) {
    model_shape shapes[] = {{1, {length}}, {0, {0}}};
    model_buffer inputs[] = {{prompt, 8 * length}, {&stop, 8}}, output = {NULL, 0};
    if (!say("generated", model_run_shaped(instance, "generate", shapes, inputs, 2, &output, 1)))
        print_output("generated", 0);
}

static int ramps(const char *word, void *count) {
    int64_t totals[3];
    model_buffer input = {count, 8}, outputs[] = {{NULL, 0}, {totals, sizeof totals}};
    int status = say(word, model_run(instance, "ramps", &input, 1, outputs, 2));
    if (status == MODEL_OK && *word == 'r') print_output(word, 0), print_output(word, 1);
    return status;
}

int main(void) {
    if (model_create("model.safetensors", 2, &instance) != MODEL_OK) return 1;
    print_output("early", 0);
    int64_t prompt[] = {3, 1, 4, 1, 5}, wrong[] = {2, 99}, calls;
    for (int64_t stop = 0; stop < 11; stop++) generate(prompt, 1 + (size_t)stop % 5, stop);
    generate(wrong, 2, 0);
    print_output("failed", 0);
    model_get_state(instance, "calls", &calls, 8);
    printf("calls %lld\n", (long long)calls);

    model_shape scalar = {0, {0}}, shapes[2];
    size_t bytes[2];
    model_output_shapes(instance, "ramps", &scalar, 1, shapes, bytes, 2);
    printf("foreseen %d %zu %zu %zu\n", shapes[0].sizes[0] == MODEL_FROM_DATA, shapes[0].sizes[1], bytes[0], bytes[1]);
    int64_t counts[] = {3, 0, 2000, 1}, negative = -1, large = (int64_t)1 << 33, huge = (int64_t)1 << 39;
    for (int i = 0; i < 4; i++) ramps("ramps", &counts[i]);
    int before = mappings;
    ramps("again", &counts[2]);
    printf("mappings %d\n", mappings - before);
    print_output("beyond", 2);
    model_buffer held;
    model_last_output(instance, 0, NULL, &held);
    ramps("held", held.data);
    ramps("negative", &negative), ramps("large", &large), ramps("huge", &huge);
    ramps("ramps", &counts[0]);
    model_destroy(instance);
    return 0;
}
