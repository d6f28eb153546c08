from convgrad._cpu.conv.direct.state cimport Variant


cdef Variant CHANNEL_LANES
