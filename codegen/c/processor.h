#pragma once

#include <stdbool.h>

/* Whether this processor runs the code of a target, such as "x86-64-v3", of its own architecture. */
bool processor_runs(const char *target);
