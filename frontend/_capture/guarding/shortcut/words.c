/* Compares words of the interpreter's memory with a table. The caller holds the GIL, so each function is one step. */

#include <stdint.h>

/* These are in CPython's stable ABI. */
void *PyBool_FromLong(long value);
void *PyTuple_New(int64_t length);
int PyTuple_SetItem(void *tuple, int64_t index, void *item);
void Py_IncRef(void *object);
void Py_DecRef(void *object);

struct word {
    const uint64_t *address;
    uint64_t value;
};

/* After the words come the addresses of some objects, which are alive if all the words have their values. */
struct table {
    int64_t count;
    int64_t objects;
    struct word words[];
};

/* An address is sure to be valid only if the words before it have their values, so this stops at the first change. */
static int is_unchanged(const struct table *table) {
    const struct word *end = table->words + table->count;
    for (const struct word *word = table->words; word != end; word++) {
        if (*word->address != word->value) return 0;
    }
    return 1;
}

/* Returns a tuple of the table's objects, or False if a word has changed. */
void *gradkiln_fetch(const struct table *table) {
    /* Allocating may start a collection, which runs any code, so it comes before the check. */
    void *tuple = PyTuple_New(table->objects);
    if (!tuple) return tuple;
    if (!is_unchanged(table)) {
        Py_DecRef(tuple);
        return PyBool_FromLong(0);
    }
    void *const *objects = (void *const *)(table->words + table->count);
    for (int64_t index = 0; index < table->objects; index++) {
        Py_IncRef(objects[index]);
        PyTuple_SetItem(tuple, index, objects[index]);
    }
    return tuple;
}

/* Copies memory that the table's words show to be valid. Returns 0, and copies nothing, if one has changed. */
int gradkiln_copy(const struct table *table, uint64_t *target, const uint64_t *source, int64_t count) {
    if (!is_unchanged(table)) return 0;
    for (int64_t index = 0; index < count; index++) target[index] = source[index];
    return 1;
}
