/* Reads MultiSlot text into columns. A line has, for each column, a count and that many values. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_COUNT = UINT16_MAX, MAX_LINE = 1 << 24 };

typedef struct {
    char *bytes;
    size_t size, capacity;
} vector;

typedef struct {
    enum { IDS = 'i', FLOATS = 'f', WORD = 'w' } kind;
    size_t width; /* the count that every line must have, or 0 for any */
    vector values;
    vector lengths; /* without a width: a uint16_t for each example, in values or a word's bytes */
} column;

typedef enum {
    FINE,
    OUT_OF_MEMORY,
    LINE_TOO_LONG,
    LINE_ENDS_EARLY,
    LINE_GOES_ON,
    BAD_COUNT,
    WRONG_WIDTH,
    BAD_VALUE,
} outcome;

typedef struct {
    column *columns;
    size_t column_count;
    bool drops_zeros;
    /* How far it has got: the lines that it has finished, and its place in the next. */
    size_t lines, column;
    const char *at, *line_end;
} parser;

/* Appends the text's examples to the columns. It stops at the first word that is at fault. */
outcome parse(parser *parser, const char *text, size_t size);

/* Where the word ends that the parser is at. */
const char *word_end(const parser *parser);

void parser_free(parser *parser);
