from convgrad._cpu.conv.job cimport Job


# Returns whether it has dropped taps. The job's dw then lacks them too.
cdef bint simplify_job(Job* job) noexcept nogil
