#define _GNU_SOURCE
#include "areas.h"

#include <sys/mman.h>

char *map_memory(size_t bytes) {
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

void release_area(const struct area *area) {
    if (area->memory) munmap(area->memory, area->bytes);
}

bool grow_area(struct area *area, size_t bytes, size_t spare) {
    if (area->memory && bytes <= area->bytes) return true;
    size_t mapped = (bytes > 0 ? bytes : 1) + spare;
    char *memory = map_memory(mapped);
    if (!memory) return spare > 0 && grow_area(area, bytes, 0);
    release_area(area);
    area->memory = memory;
    area->bytes = mapped;
    return true;
}
