/* Replies to each line of the input: ./chat [LONGEST_REPLY]. chat.py builds this, beside the two files that it reads.
 * The tokenizer merges pairs of bytes as SmolLM2's does, but splits words only at spaces. So it differs for
 * runs of spaces, and for a few words with punctuation. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "smol.h"

enum { CONTEXT = 1024, LONGEST_REPLY = 256, MOST_WORDS = 1 << 16, LONGEST_LINE = 1 << 14 };

/* Each starts with its length. */
static unsigned char *words[MOST_WORDS];
static int word_count;
/* The whole talk. The model has read the first `read_count` tokens. */
static int64_t tokens[CONTEXT];
static size_t token_count, read_count;

static void fail(const char *problem) {
    fprintf(stderr, "chat: %s\n", problem);
    exit(1);
}

static void read_vocabulary(void) {
    FILE *file = fopen("vocabulary.bin", "rb");
    if (!file) fail("there is no vocabulary.bin here");
    for (int length; (length = fgetc(file)) != EOF; word_count++) {
        unsigned char *word = malloc(1 + length);
        if (word_count == MOST_WORDS || !word || fread(word + 1, 1, length, file) != (size_t)length)
            fail("cannot read vocabulary.bin");
        word[0] = (unsigned char)length;
        words[word_count] = word;
    }
    fclose(file);
}

/* Returns the token with these bytes, or `word_count` if there is none. */
static int find(const char *text, size_t length) {
    int id = 0;
    while (id < word_count && (words[id][0] != length || memcmp(words[id] + 1, text, length))) id++;
    return id;
}

static void append(int token) {
    if (token_count == CONTEXT) fail("the talk has outgrown its 1024 tokens");
    /* The vocabulary lacks a few bytes, which are left out. */
    if (token < word_count) tokens[token_count++] = token;
}

/* Starts from single bytes, and keeps joining the neighbours that make the earliest token. */
static void append_word(const char *word, size_t length) {
    static size_t starts[LONGEST_LINE + 1];
    size_t count = length;
    for (size_t i = 0; i <= count; i++) starts[i] = i;
    for (;;) {
        int best = word_count;
        size_t place = 0;
        for (size_t i = 1; i < count; i++) {
            int joined = find(word + starts[i - 1], starts[i + 1] - starts[i - 1]);
            if (joined < best) best = joined, place = i;
        }
        if (!place) break;
        memmove(starts + place, starts + place + 1, (count-- - place) * sizeof *starts);
    }
    for (size_t i = 0; i < count; i++) append(find(word + starts[i], starts[i + 1] - starts[i]));
}

static void append_text(const char *text) {
    for (size_t length; *text; text += length) {
        length = 1 + strcspn(text + 1, " ");
        append_word(text, length);
    }
}

/* Has the model read the tokens that are new, and returns the likeliest to follow. */
static int next_token(smol_instance *model) {
    static float logits[MOST_WORDS];
    size_t count = token_count - read_count, choices = smol_entry_at(0)->outputs[0].shape[0];
    if (choices != (size_t)word_count) fail("vocabulary.bin is another model's");
    smol_shape shapes[] = {{1, {count}}, {1, {read_count}}};
    smol_buffer inputs[] = {{tokens + read_count, count * sizeof *tokens}, {NULL, 0}};
    smol_buffer output = {logits, choices * sizeof *logits};
    int status = smol_run_shaped(model, "next", shapes, inputs, 2, &output, 1), best = 0;
    if (status != SMOL_OK) fail(smol_message(model, status));
    read_count = token_count;
    for (int id = 1; id < word_count; id++)
        if (logits[id] > logits[best]) best = id;
    return best;
}

int main(int argc, char **argv) {
    int longest_reply = argc > 1 ? atoi(argv[1]) : LONGEST_REPLY;
    if (longest_reply < 1) fail("the argument is the most tokens that a reply may have");
    read_vocabulary();
    smol_instance *model;
    int status = smol_create("smol.safetensors", 0, &model);
    if (status != SMOL_OK) fail(smol_message(NULL, status));
    int open = find("<|im_start|>", 12), close = find("<|im_end|>", 10);
    append(open), append_text("system\nYou are a helpful assistant.");
    static char line[LONGEST_LINE];
    while (fgets(line, sizeof line, stdin)) {
        if (!strchr(line, '\n') && !feof(stdin)) fail("the line is too long");
        size_t length = strlen(line);
        while (length && strchr(" \t\r\n", line[length - 1])) line[--length] = 0;
        if (!length) continue;
        append(close), append_text("\n"), append(open), append_text("user\n"), append_text(line);
        append(close), append_text("\n"), append(open), append_text("assistant\n");
        for (int count = 0, token; count < longest_reply && (token = next_token(model)) != close; count++) {
            append(token);
            fwrite(words[token] + 1, 1, words[token][0], stdout);
            fflush(stdout);
        }
        putchar('\n');
        fflush(stdout);
    }
    smol_destroy(model);
    return 0;
}
