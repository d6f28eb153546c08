from convgrad._cpu.conv.direct.state cimport GemmConfig


cdef GemmConfig INTEGER_DOT
