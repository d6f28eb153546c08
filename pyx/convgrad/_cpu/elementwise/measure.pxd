from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.elementwise.normalize cimport Normalize
from convgrad._cpu.runtime.team cimport Team


cdef void plan_measure(const Normalize* norm, Team* team) noexcept nogil
# Returns the Moments of each channel or group, in the team's shared scratch.
cdef Moments* run_measure(const Normalize* norm, Team* team) noexcept nogil
