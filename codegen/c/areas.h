/* The memory that an instance maps. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A mapping that grows with the largest call so far. */
struct area {
    char *memory;
    size_t bytes;
};

/* Returns zeroed memory, or NULL. */
char *map_memory(size_t bytes);

/* Sees to it that an area has so many bytes. If it must grow, it gets `spare` more if they can be had. */
bool grow_area(struct area *area, size_t bytes, size_t spare);

void release_area(const struct area *area);
