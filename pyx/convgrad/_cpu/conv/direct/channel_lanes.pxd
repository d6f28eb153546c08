from convgrad._cpu.conv.direct.state cimport Variant


cdef Variant CHANNEL_LANES, CHANNEL_LANES_IN_PLACE
