/* Runs size programs. No result may pass LARGEST, so the arithmetic never wraps. */
#include "sizes.h"

#include <stdbool.h>
#include <stddef.h>

/* As in runtime/size_program.py. */
enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, REQUIRE_AT_LEAST, REQUIRE_AT_MOST, REQUIRE_OTHER, STAGE };
#define LARGEST 0x3fffffffffffffff

static inline int64_t value_of(int64_t size, const int64_t *values) { return size < 0 ? values[~size] : size; }

static inline bool is_in_range(int64_t value) { return -LARGEST <= value && value <= LARGEST; }

static inline int64_t magnitude(int64_t value) { return value < 0 ? -value : value; }

static inline bool can_multiply(int64_t left, int64_t right) {
    int64_t a = magnitude(left), b = magnitude(right);
    /* Most factors are small, and spare the division. */
    return (a | b) >> 31 == 0 || b == 0 || a <= LARGEST / b;
}

/* Returns false if the operation fails. */
static inline bool apply(int64_t operation, int64_t left, int64_t right, int64_t *result) {
    *result = left;
    if (operation == REQUIRE_AT_LEAST) return left >= right;
    if (operation == REQUIRE_AT_MOST) return left <= right;
    if (operation == REQUIRE_OTHER) return left != right;
    if (!is_in_range(left) || !is_in_range(right)) return false;
    int64_t value = 0;
    if (operation == ADD)
        value = left + right;
    else if (operation == MAXIMUM)
        value = left > right ? left : right;
    else if (operation == MINIMUM)
        value = left < right ? left : right;
    else if (operation == SUBTRACT)
        value = left - right;
    else if (operation == MULTIPLY && can_multiply(left, right))
        value = left * right;
    else if (operation == DIVIDE && right > 0)
        value = left / right - (left % right < 0);
    else
        return false;
    if (!is_in_range(value)) return false;
    *result = value;
    return true;
}

/* The running pool may be that of an older artifact, which calls even a step without tasks. */
static int do_nothing(void *const *bases, const struct reference *references, uint64_t first, uint64_t end,
                      void *scratch) {
    (void)bases;
    (void)references;
    (void)first;
    (void)end;
    (void)scratch;
    return 0;
}

/* `references` is where those of the step `first` go. */
static void write_steps(const struct size_program *program, const int64_t *values, uint64_t first, uint64_t end,
                        struct step *steps, struct reference *references) {
    for (uint64_t number = first; number < end; number++) {
        const struct step *planned = &program->steps[number];
        struct step *step = &steps[number];
        int64_t tasks = value_of((int64_t)planned->tasks, values), count = program->reference_counts[number];
        step->kernel = planned->kernel;
        if (tasks <= 0) step->kernel = do_nothing;
        step->references = references;
        step->tasks = (uint64_t)tasks;
        step->parts = (uint64_t)value_of((int64_t)planned->parts, values);
        for (int64_t place = 0; place < count; place++) {
            references[place].base = planned->references[place].base;
            references[place].offset = value_of(planned->references[place].offset, values);
        }
        references += count;
    }
}

/* The instruction `first` is one of the stage's. */
static uint64_t evaluate(const struct size_program *program, int64_t *values, uint64_t first, int64_t stage) {
    int64_t *results = values + program->symbol_count;
    bool is_due = true;
    for (uint64_t number = first; number < program->instruction_count; number++) {
        const struct size_instruction *instruction = &program->instructions[number];
        if (instruction->operation == STAGE) {
            is_due = instruction->left == stage;
        } else if (is_due) {
            int64_t left = value_of(instruction->left, values), right = value_of(instruction->right, values);
            if (!apply(instruction->operation, left, right, &results[number])) return number + 1;
        }
    }
    return 0;
}

uint64_t gradkiln_evaluate_sizes(const struct size_program *program, int64_t *values, struct step *steps,
                                 struct reference *references) {
    uint64_t failed = evaluate(program, values, 0, 0);
    if (!failed && steps) write_steps(program, values, 0, program->step_count, steps, references);
    return failed;
}

uint64_t gradkiln_evaluate_stage(const struct size_program *program, int64_t *values, uint64_t first, int64_t size) {
    values[program->symbol_count + first] = size;
    return evaluate(program, values, first, program->instructions[first].left);
}

void gradkiln_fit_steps(const struct size_program *program, const int64_t *values, uint64_t first, uint64_t count,
                        struct step *steps, struct reference *references) {
    if (count == 0) return;
    write_steps(program, values, first, first + count, steps, references + (steps[first].references - references));
}
