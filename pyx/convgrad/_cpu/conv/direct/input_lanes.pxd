from convgrad._cpu.conv.direct.state cimport Variant


cdef Variant INPUT_LANES
