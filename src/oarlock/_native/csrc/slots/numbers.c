#include "numbers.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#ifdef __APPLE__
#include <xlocale.h>
#endif

/* This is enough for the largest double, as "%f" prints it. */
enum { LONGEST_FLOAT = 400 };

const char *read_float_slowly(const char *at, const char *end, float *number) {
    /* Without an x or a bracket, `strtof` finds no hexadecimal number and no NaN's payload. */
    static const char ALLOWED[] = "0123456789+-.eEaAfFiInNtTyY";
    char text[LONGEST_FLOAT + 1], *stop;
    size_t size = 0;
    for (; size < LONGEST_FLOAT && at + size < end && at[size] && strchr(ALLOWED, at[size]); size++)
        text[size] = at[size];
    text[size] = '\0';

    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0), before = uselocale(plain);
    errno = 0;
    *number = strtof(text, &stop);
    bool overflows = errno == ERANGE && isinf(*number);
    uselocale(before);
    if (plain) freelocale(plain);
    return stop == text || overflows ? NULL : at + (stop - text);
}
