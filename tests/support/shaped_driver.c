/* Uses entry points whose sizes vary as a program would, mistakes included, and prints what happens.
 * test_c_shapes.py defines the entry points. The program is linked with --wrap=mmap, to count allocations. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static model_instance *instance;
static size_t mappings, last_mapped;

void *__real_mmap(void *address, size_t bytes, int protection, int flags, int file, long offset);

void *__wrap_mmap(void *address, size_t bytes, int protection, int flags, int file, long offset) {
    mappings++;
    last_mapped = bytes;
    /* Whether the system refuses depends on how it overcommits. */
    return bytes >> 36 ? (void *)-1 : __real_mmap(address, bytes, protection, flags, file, offset);
}

static void show(const char *what, int status) {
    printf("%s %d %s\n", what, status, model_message(instance, status));
}

/* Exactly so much memory, so that the sanitizer sees any access beyond it. */
static model_buffer floats(size_t count) {
    float *data = count ? malloc(count * sizeof *data) : NULL;
    for (size_t i = 0; i < count; i++) data[i] = (float)(i % 11) / 8;
    model_buffer buffer = {data, count * sizeof *data};
    return buffer;
}

static void train(const char *what, size_t rows, size_t labels) {
    model_shape shapes[] = {{2, {rows, 6}}, {1, {labels}}};
    int64_t y[64];
    for (size_t i = 0; i < 64; i++) y[i] = (int64_t)i % 3;
    float loss = -1;
    model_buffer inputs[] = {floats(rows * 6), {y, labels * sizeof *y}}, output = {&loss, sizeof loss};
    int status = model_run_shaped(instance, "train", shapes, inputs, 2, &output, 1);
    if (status) show(what, status);
    printf("loss %.9g\n", loss);
    free(inputs[0].data);
}

static void outer(const char *what, size_t rows, size_t columns, size_t skipped) {
    model_shape shapes[] = {{1, {rows}}, {1, {columns}}, {1, {skipped}}}, shape;
    size_t bytes;
    int status = model_output_shapes(instance, "outer", shapes, 3, &shape, &bytes, 1);
    if (status) {
        show(what, status);
        model_buffer nothing[3] = {{NULL, 0}};
        if (model_run_shaped(instance, "outer", shapes, nothing, 3, nothing, 1) != status) exit(2);
        if (model_reserve(instance, "outer", shapes, 3) != status) exit(3);
        return;
    }
    model_buffer inputs[] = {floats(rows), floats(columns), {NULL, 0}}, output = floats(bytes / sizeof(float));
    if (model_run_shaped(instance, "outer", shapes, inputs, 3, &output, 1)) exit(4);
    printf("%s %zu %zu %zu", what, shape.rank, shape.sizes[0], shape.sizes[1]);
    for (size_t i = 0; *what == '=' && i < bytes / sizeof(float); i++) printf(" %.9g", ((float *)output.data)[i]);
    printf("\n");
    free(inputs[0].data), free(inputs[1].data), free(output.data);
}

static void static_and_shaped(void) {
    model_shape shape = {1, {2}}, wrong = {1, {3}}, flat = {SIZE_MAX, {2}};
    float x[2] = {1, 2}, y[2];
    model_buffer input = {x, sizeof x}, output = {y, sizeof y};
    show("static", model_run(instance, "fixed", &input, 1, &output, 1) || y[1] != -2);
    show("both", model_run_shaped(instance, "fixed", &shape, &output, 1, &input, 1) || x[1] != 2);
    show("fixed", model_run_shaped(instance, "fixed", &wrong, &input, 1, &output, 1));
    show("rank", model_run_shaped(instance, "fixed", &flat, &input, 1, &output, 1));
    show("null", model_run_shaped(instance, "fixed", NULL, &input, 1, &output, 1));
    show("outputs", model_output_shapes(instance, "fixed", &shape, 1, NULL, NULL, 2));
    show("nobody", model_reserve(NULL, "fixed", &shape, 1));
    show("unshaped", model_run(instance, "pick", &input, 1, &output, 1));

    int64_t index = 2;
    model_shape shapes[] = {{1, {2}}, {0, {0}}};
    model_buffer inputs[] = {input, {&index, sizeof index}}, one = {y, sizeof *y};
    show("bytes", model_run_shaped(instance, "pick", shapes, inputs, 2, &output, 1));
    show("index", model_run_shaped(instance, "pick", shapes, inputs, 2, &one, 1));
}

int main(void) {
    const model_axis *axis;
    for (size_t i = 0; (axis = model_axis_at("outer", i)); i++)
        printf("axis %zu %zu %zu %zu %zu %zu %s\n", axis->is_output, axis->tensor, axis->axis, axis->min, axis->max,
               axis->step, axis->name);
    if (model_axis_at("fixed", 0) || model_axis_at(NULL, 0) || model_axis_at("nothing", 0)) exit(5);
    if (model_create("model.safetensors", 3, &instance)) exit(6);

    train("", 5, 5), train("", 33, 33), train("many", 41, 41), train("unequal", 5, 4), train("", 2, 2);
    static_and_shaped();
    outer("=", 0, 3, 0), outer("=", 1, 1, 0), outer("=", 19, 37, 4), outer("=", 19, 37, 4), outer("=", 3, 5, 5);
    outer("even", 3, 4, 0), outer("skipped", 3, 5, 6), outer("negative", (size_t)-1, 5, 0);
    outer("wraps", (size_t)1 << 32, ((size_t)1 << 32) + 1, 0), outer("large", (size_t)1 << 20, ((size_t)1 << 20) + 1, 0);

    model_shape huge[] = {{1, {1 << 18}}, {1, {(1 << 18) + 1}}, {1, {0}}}, most[] = {{1, {300}}, {1, {301}}, {1, {0}}};
    show("memory", model_reserve(instance, "outer", huge, 3));
    show("reserve", model_reserve(instance, "outer", most, 3));
    size_t before = mappings;
    for (size_t rows = 300; rows > 0; rows /= 2) outer("small", rows, 301, 0), outer("small", 300, rows | 1, 0);
    printf("reserved %zu %zu\n", last_mapped, mappings - before);
    for (size_t rows = 301; rows < 600; rows += 3) outer("growing", rows, 301, 0);
    printf("grown %zu\n", mappings - before);
    model_destroy(instance);
    return 0;
}
