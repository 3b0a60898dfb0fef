/* A file is written as a draft beside its place, and then renamed. The rules are those of runtime/files.py, so Python
 * and C each remove the drafts that the other abandoned.
 */
#pragma once

#include <limits.h>
#include <stdbool.h>

struct draft {
    char path[PATH_MAX];
    char lock_path[PATH_MAX];
    int lock;
};

/* Chooses the path of a draft beside `destination`, and takes its lock. On failure, errno says why. */
bool begin_draft(struct draft *draft, const char *destination);

/* Removes the draft, unless it has been renamed, and its lock. It leaves errno alone. */
void end_draft(const struct draft *draft);
