/* Uses the C interface of `exporting.trainer` as a program would, mistakes included, and prints what happens. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static float x[8 * 6], loss;
static int64_t y[8];
static model_instance *instance;

static void read_file(const char *path, void *data, size_t bytes) {
    FILE *file = fopen(path, "rb");
    if (!file || fread(data, 1, bytes, file) != bytes) exit(2);
    fclose(file);
}

static void show(const char *what, int status) {
    printf("%s %d %s\n", what, status, model_message(instance, status));
}

static int train(model_instance *own, float *result) {
    model_buffer inputs[] = {{x, sizeof x}, {y, sizeof y}}, output = {result, sizeof *result};
    return model_run(own, "train", inputs, 2, &output, 1);
}

static void steps(int count) {
    while (count--) {
        if (train(instance, &loss)) exit(3);
        printf("loss %.17g\n", loss);
    }
}

static void *alone(void *result) {
    model_instance *own;
    if (model_create("model.safetensors", 2, &own) || train(own, result) || train(own, result)) exit(4);
    model_destroy(own);
    return NULL;
}

int main(void) {
    read_file("x.bin", x, sizeof x);
    read_file("y.bin", y, sizeof y);
    show("missing", model_create("missing", 1, &instance));
    show("foreign", model_create("x.bin", 1, &instance));
    show("altered", model_create("altered.safetensors", 1, &instance));
    show("threads", model_create("model.safetensors", -1, &instance));
    if (model_create("model.safetensors", 3, &instance)) exit(5);
    steps(3);

    model_buffer input = {x, sizeof x}, small = {x, 4}, inside = {x + 1, 8 * 3 * sizeof(float)};
    show("entry", model_run(instance, "%s", &input, 1, &inside, 1));
    show("count", model_run(instance, "predict", &input, 1, NULL, 0));
    show("size", model_run(instance, "predict", &small, 1, &inside, 1));
    show("overlap", model_run(instance, "predict", &input, 1, &inside, 1));
    int64_t label = y[5];
    y[5] = 42;
    show("label", train(instance, &loss));
    y[5] = label;
    show("name", model_get_state(instance, "nothing", &loss, sizeof loss));
    show("weights", model_load_state(instance, "model.safetensors"));
    show("pipe", model_save_state(instance, "pipe"));
    show("folder", model_save_state(instance, "missing/state"));

    double rate = 0.1;
    if (model_set_state(instance, "optimizer.param_groups.0.lr", &rate, sizeof rate)) exit(6);
    if (model_save_state(instance, "from-c")) exit(7);
    model_destroy(instance);
    if (model_create("model.safetensors", 0, &instance) || model_load_state(instance, "from-c")) exit(8);
    steps(3);
    if (model_load_state(instance, "from-python")) exit(9);
    if (model_get_state(instance, "optimizer.state.0.bias.step", &loss, sizeof loss)) exit(10);
    printf("resumed %g\n", loss);
    steps(1);
    model_destroy(instance);

    pthread_t threads[2];
    float results[2];
    for (int i = 0; i < 2; i++) pthread_create(&threads[i], NULL, alone, &results[i]);
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    printf("together %.17g %.17g\n", results[0], results[1]);
    return 0;
}
