from convgrad._cpu.conv.direct.state cimport Variant


cdef Variant SUMMED_PIXEL_LANES
