/* Size programs, which turn the values of a program's symbols into every number that depends on them. Like pool.h,
 * this is the one definition of their memory, and part of the artifact format.
 *
 * A size program fills an array of values: first come the symbols, and then one for each instruction. Wherever a
 * program with symbols has a size, a number from 0 up stands for itself, and -1 - k for the value k.
 *
 * A size that is read from data has a stage of its own: the instructions that must wait for it. The rest are stage 0.
 */
#pragma once

#include "pool.h"

/* `operation` is an `Operation` of size_program.py. `left` and `right` are sizes, and refer only to earlier values. */
struct size_instruction {
    int64_t operation;
    int64_t left;
    int64_t right;
    int64_t message; /* the number of what to say if it fails */
};

struct size_program {
    uint64_t symbol_count;
    uint64_t instruction_count;
    const struct size_instruction *instructions;
    uint64_t step_count;
    const struct step *steps;        /* their tasks, their parts and their references' offsets are sizes */
    const int64_t *reference_counts; /* one for each step */
};

/* Computes stage 0 of `values` from the symbols at its start. Returns 0, or 1 + the number of the instruction that
 * failed, whose value is then its left operand.
 *
 * If all went well and `steps` is not null, it gets the steps to run at these sizes, and `references` gets all their
 * references. A step without tasks gets a kernel that does nothing. */
uint64_t gradkiln_evaluate_sizes(const struct size_program *program, int64_t *values, struct step *steps,
                                 struct reference *references);

/* Makes `size` the value of the instruction `first`, which begins a stage, and then computes that stage. It returns
 * what gradkiln_evaluate_sizes() does. */
uint64_t gradkiln_evaluate_stage(const struct size_program *program, int64_t *values, uint64_t first, int64_t size);

/* Writes anew some of the steps that gradkiln_evaluate_sizes() has written, and their references. */
void gradkiln_fit_steps(const struct size_program *program, const int64_t *values, uint64_t first, uint64_t count,
                        struct step *steps, struct reference *references);
