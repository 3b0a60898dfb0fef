#define _GNU_SOURCE
#include "sealed.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "draft.h"
#include "model.h"
#include "xxh64.h"

static bool is_intact(const struct sealed *sealed, enum contents contents, const char *file) {
    size_t start = sealed->checksum_offset, end = start + XXH64_DIGITS;
    if (memcmp(file, sealed->header, start)) return false;
    if (memcmp(file + end, sealed->header + end, sealed->header_bytes - end)) return false;
    if (contents == SAME_DATA && memcmp(file + start, sealed->header + start, XXH64_DIGITS)) return false;
    char digits[XXH64_DIGITS + 1];
    xxh64_digits(file + sealed->header_bytes, sealed->file_bytes - sealed->header_bytes, sealed->seed, digits);
    return memcmp(file + start, digits, XXH64_DIGITS) == 0;
}

/* Maps a file over the start of anonymous memory, which supplies the zeros. */
static char *map_file(const struct sealed *sealed, int file) {
    char *memory = mmap(NULL, sealed->mapped_bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return memory;
    char *mapping = mmap(memory, sealed->file_bytes, PROT_READ, MAP_PRIVATE | MAP_POPULATE | MAP_FIXED, file, 0);
    if (mapping == MAP_FAILED) munmap(memory, sealed->mapped_bytes);
    return mapping;
}

int map_sealed(const struct sealed *sealed, enum contents contents, const char *path, char **mapping) {
    if (!path) return MODEL_ERROR_ARGUMENT;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return MODEL_ERROR_FILE;
    if (lseek(file, 0, SEEK_END) != (off_t)sealed->file_bytes) {
        close(file);
        return MODEL_ERROR_FORMAT;
    }
    *mapping = map_file(sealed, file);
    close(file);
    if (*mapping == MAP_FAILED) return MODEL_ERROR_FILE;
    if (is_intact(sealed, contents, *mapping)) return MODEL_OK;
    munmap(*mapping, sealed->mapped_bytes);
    return MODEL_ERROR_FORMAT;
}

static bool write_all(FILE *file, const char *data, size_t size) { return fwrite(data, 1, size, file) == size; }

static bool write_contents(const struct sealed *sealed, const char *data, FILE *file) {
    size_t start = sealed->checksum_offset, end = start + XXH64_DIGITS;
    size_t data_bytes = sealed->file_bytes - sealed->header_bytes;
    char digits[XXH64_DIGITS + 1];
    xxh64_digits(data, data_bytes, sealed->seed, digits);
    return write_all(file, sealed->header, start) && write_all(file, digits, XXH64_DIGITS) &&
           write_all(file, sealed->header + end, sealed->header_bytes - end) && write_all(file, data, data_bytes);
}

/* Makes a new file, and returns true once all of it is on the disk. It gets the permissions of `replaced`, if any. */
static bool write_file(const struct sealed *sealed, const char *data, const char *path, const struct statx *replaced) {
    FILE *file = fopen(path, "wbxe");
    if (!file) return false;
    if (replaced) fchmod(fileno(file), (mode_t)(replaced->stx_mode & ~S_IFMT));
    bool is_written = write_contents(sealed, data, file) && fflush(file) == 0 && fsync(fileno(file)) == 0;
    return fclose(file) == 0 && is_written;
}

int save_sealed(const struct sealed *sealed, const char *data, const char *path) {
    if (!path) return MODEL_ERROR_ARGUMENT;
    /* A link stays, and what it points to is replaced. */
    char resolved[PATH_MAX];
    if (realpath(path, resolved)) path = resolved;
    struct statx replaced;
    bool exists = statx(AT_FDCWD, path, 0, STATX_TYPE | STATX_MODE, &replaced) == 0;
    if (exists && !S_ISREG(replaced.stx_mode)) {
        errno = EINVAL;
        return MODEL_ERROR_FILE;
    }
    struct draft draft;
    if (!begin_draft(&draft, path)) return MODEL_ERROR_FILE;
    bool is_saved = write_file(sealed, data, draft.path, exists ? &replaced : NULL) && rename(draft.path, path) == 0;
    end_draft(&draft);
    return is_saved ? MODEL_OK : MODEL_ERROR_FILE;
}
