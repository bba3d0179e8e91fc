/* The parser reads MultiSlot text into columns. For each column, a line has a count and that many
 * values. */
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
    /* These give the progress: the finished lines, and the position in the next line. */
    size_t lines, column;
    const char *at, *line_end;
} parser;

/* Append the text's examples to the columns. Parsing stops at the first invalid word. */
outcome parse(parser *parser, const char *text, size_t size);

/* Return the end of the parser's current word. */
const char *word_end(const parser *parser);

void parser_free(parser *parser);
