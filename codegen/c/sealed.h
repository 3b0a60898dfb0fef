/* The sealed files of runtime/artifact/container.py. A library knows their headers beforehand, so it parses nothing. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* What a file must look like. */
struct sealed {
    const char *header; /* all that precedes the data */
    size_t header_bytes;
    size_t file_bytes;
    size_t mapped_bytes;    /* the file, and then zeros that it leaves out */
    size_t checksum_offset; /* of the digits within the header */
    uint64_t seed;          /* of the checksum */
};

/* Whether a file must hold the very data that its header was made for. */
enum contents { SAME_DATA, ANY_DATA };

/* Checks a file, and maps it privately for reading. Returns a status. */
int map_sealed(const struct sealed *sealed, enum contents contents, const char *path, char **mapping);

/* Writes a file atomically. Returns a status. */
int save_sealed(const struct sealed *sealed, const char *data, const char *path);
