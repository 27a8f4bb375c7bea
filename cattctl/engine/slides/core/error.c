#include "core.h"

#include <stdarg.h>
#include <stdio.h>

bool fail(Error *error, Fault fault, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->fault = fault;
    return false;
}
