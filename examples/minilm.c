/* Prints how near each sentence is to the first. minilm.py builds this, beside the two files that it reads.
 * The tokenizer is BERT's WordPiece, for ASCII text. */
#include <ctype.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "minilm.h"

enum { MOST_WORDS = 1 << 15, LONGEST_WORD = 100 };

static char words[MOST_WORDS][LONGEST_WORD + 3];
static int word_count;

static void fail(const char *problem) {
    fprintf(stderr, "similar: %s\n", problem);
    exit(1);
}

static void read_vocabulary(void) {
    FILE *file = fopen("vocab.txt", "r");
    if (!file) fail("there is no vocab.txt here");
    for (; word_count < MOST_WORDS && fgets(words[word_count], sizeof *words, file); word_count++)
        words[word_count][strcspn(words[word_count], "\n")] = 0;
    if (fgetc(file) != EOF) fail("vocab.txt has too many words");
    fclose(file);
}

static int find(const char *word) {
    for (int id = 0; id < word_count; id++)
        if (!strcmp(words[id], word)) return id;
    return -1;
}

/* Cuts a word into the longest pieces that are known, and returns their number. */
static size_t cut_word(const char *word, int length, int64_t *ids) {
    size_t count = 0;
    for (int start = 0, end; start < length; start = end) {
        int id = -1;
        for (end = length; end > start && length <= LONGEST_WORD; end--) {
            char piece[sizeof *words];
            snprintf(piece, sizeof piece, "%s%.*s", start ? "##" : "", end - start, word + start);
            if ((id = find(piece)) >= 0) break;
        }
        if (id < 0) {
            ids[0] = find("[UNK]");
            return 1;
        }
        ids[count++] = id;
    }
    return count;
}

/* Puts the text in lower case. `ids` has room for a token for each letter, and two more. */
static size_t tokenize(char *text, int64_t *ids) {
    for (char *letter = text; *letter; letter++) {
        if (*letter & 0x80) fail("this example reads only ASCII text");
        *letter = (char)tolower(*letter);
    }
    size_t count = 0;
    ids[count++] = find("[CLS]");
    for (int length; *text; text += length) {
        for (length = 1; isalnum(text[0]) && isalnum(text[length]); length++) {}
        if (isgraph(*text)) count += cut_word(text, length, ids + count);
    }
    ids[count++] = find("[SEP]");
    return count;
}

static void embed(minilm_instance *model, char *text, minilm_buffer vector) {
    int64_t *ids = malloc((strlen(text) + 2) * sizeof *ids);
    if (!ids) fail("out of memory");
    size_t count = tokenize(text, ids);
    minilm_shape shape = {2, {1, count}};
    minilm_buffer input = {ids, count * sizeof *ids};
    int status = minilm_run_shaped(model, NULL, &shape, &input, 1, &vector, 1);
    if (status != MINILM_OK) fail(minilm_message(model, status));
    free(ids);
}

int main(int argc, char **argv) {
    if (argc < 3) fail("give a sentence, and at least one to compare it with");
    read_vocabulary();
    minilm_instance *model;
    int status = minilm_create("minilm.safetensors", 0, &model);
    if (status != MINILM_OK) fail(minilm_message(NULL, status));
    size_t width = minilm_entry_at(0)->outputs[0].shape[1];
    float first[width], other[width];
    embed(model, argv[1], (minilm_buffer){first, sizeof first});
    for (int number = 2; number < argc; number++) {
        embed(model, argv[number], (minilm_buffer){other, sizeof other});
        float nearness = 0;
        for (size_t i = 0; i < width; i++) nearness += first[i] * other[i];
        printf("%9.6f %s\n", nearness, argv[number]);
    }
    minilm_destroy(model);
    return 0;
}
