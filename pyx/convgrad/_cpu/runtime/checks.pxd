# Preconditions. They are C's assert, which only the sanitizer build compiles in; Cython's own needs the GIL.
#
# Cython may work out a condition in temporaries before it calls `require`. The optimiser drops those again, unless they
# call a function of another module, so keep such calls out of a condition.
cdef extern from "<assert.h>" nogil:
    """
    #ifdef NDEBUG
    #define convgrad_require(condition) ((void)sizeof(condition)) /* so that the temporaries count as used */
    #else
    #define convgrad_require(condition) assert(condition)
    #endif
    """
    void require "convgrad_require"(bint condition)
