#include "parser.h"

#include <math.h>
#include <stdlib.h>

#include "numbers.h"

/* Paddle takes a smaller float for a zero. */
static const double NEGLIGIBLE = 1e-6;

static inline bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\r'; }

static inline const char *after_blanks(const char *at, const char *end) {
    while (at < end && is_blank(*at)) at++;
    return at;
}

const char *word_end(const parser *parser) {
    const char *at = parser->at;
    while (at < parser->line_end && !is_blank(*at)) at++;
    return at;
}

/* Advance to the next word, if the number that was read fills the current one. */
static inline bool advance(parser *parser, const char *stop) {
    if (!stop || (stop < parser->line_end && !is_blank(*stop++))) return false;
    parser->at = after_blanks(stop, parser->line_end);
    return true;
}

static bool grow(vector *vector, size_t more) {
    size_t capacity = 2 * (vector->size + more);
    char *bytes = realloc(vector->bytes, capacity);
    if (bytes) vector->bytes = bytes, vector->capacity = capacity;
    return bytes;
}

static inline bool append(vector *vector, const void *item, size_t size) {
    if (vector->size + size > vector->capacity && !grow(vector, size)) return false;
    memcpy(vector->bytes + vector->size, item, size);
    vector->size += size;
    return true;
}

static inline outcome append_length(column *column, size_t length) {
    return append(&column->lengths, &(uint16_t){length}, sizeof(uint16_t)) ? FINE : OUT_OF_MEMORY;
}

static outcome read_word(parser *parser, column *column) {
    const char *stop = word_end(parser);
    size_t length = stop - parser->at;
    if (!length || length > MAX_COUNT) return BAD_VALUE;
    if (!append(&column->values, parser->at, length)) return OUT_OF_MEMORY;
    advance(parser, stop);
    return append_length(column, length);
}

/* `are_floats` is a constant at each call, so each kind gets a loop of its own. */
static inline __attribute__((always_inline)) outcome
read_numbers(parser *parser, column *column, size_t count, bool are_floats) {
    union { uint64_t id; float real; } value = {0};
    size_t size = are_floats ? sizeof value.real : sizeof value.id, kept = 0;
    bool drops_zeros = parser->drops_zeros && !column->width;
    while (count--) {
        const char *stop = are_floats ? read_float(parser->at, parser->line_end, &value.real)
                                      : read_id(parser->at, parser->line_end, &value.id);
        if (!advance(parser, stop)) return BAD_VALUE;
        if (drops_zeros && (are_floats ? fabsf(value.real) < NEGLIGIBLE : !value.id)) {
            if (kept || count) continue;
            value.id = 0; /* a slot is never left empty */
        }
        if (!append(&column->values, &value, size)) return OUT_OF_MEMORY;
        kept++;
    }
    return column->width ? FINE : append_length(column, kept);
}

static inline outcome read_column(parser *parser, column *column) {
    uint64_t count = 1;
    const char *at = parser->at, *end = parser->line_end;
    const char *stop = end - at > 1 && at[0] == '1' && at[1] == ' ' /* by far the commonest */
                           ? at + 1
                           : read_unsigned(at, end, &count);
    size_t width = column->kind == WORD ? 1 : column->width;
    if (stop && width && count != width) return WRONG_WIDTH;
    if (!count || (!width && count > MAX_COUNT) || !advance(parser, stop)) return BAD_COUNT;
    switch (column->kind) {
    case IDS: return read_numbers(parser, column, count, false);
    case FLOATS: return read_numbers(parser, column, count, true);
    default: return read_word(parser, column);
    }
}

static outcome read_line(parser *parser) {
    parser->column = 0;
    if (parser->line_end - parser->at > MAX_LINE) return LINE_TOO_LONG;
    parser->at = after_blanks(parser->at, parser->line_end);
    if (parser->at == parser->line_end) return FINE;
    for (; parser->column < parser->column_count; parser->column++) {
        outcome result = read_column(parser, &parser->columns[parser->column]);
        if (result == OUT_OF_MEMORY) return result;
        if (result) return parser->at == parser->line_end ? LINE_ENDS_EARLY : result;
    }
    return parser->at == parser->line_end ? FINE : LINE_GOES_ON;
}

outcome parse(parser *parser, const char *text, size_t size) {
    for (const char *end = text + size; text < end; parser->lines++) {
        const char *newline = memchr(text, '\n', end - text);
        parser->at = text;
        parser->line_end = newline ? newline : end;
        outcome result = read_line(parser);
        if (result) return result;
        text = newline ? newline + 1 : end;
    }
    return FINE;
}

void parser_free(parser *parser) {
    for (size_t i = 0; i < parser->column_count; i++) {
        free(parser->columns[i].values.bytes);
        free(parser->columns[i].lengths.bytes);
    }
    free(parser->columns);
}
