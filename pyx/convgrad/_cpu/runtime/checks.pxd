# Preconditions. They are C's assert, which only the sanitizer build compiles in; Cython's own needs the GIL.
cdef extern from "<assert.h>" nogil:
    void require "assert"(bint condition)
