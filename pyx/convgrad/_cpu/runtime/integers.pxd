# Index arithmetic. Divisors are positive. The engine is compiled with C's division, so `//` truncates toward 0.
from libc.stdint cimport int64_t

from convgrad._cpu.runtime.checks cimport require


cdef enum:
    CACHE_LINE = 64  # bytes


cdef inline int64_t floor_div(int64_t value, int64_t divisor) noexcept nogil:
    require(divisor > 0)
    if divisor == 1:  # the usual case, which spares a slow division
        return value
    return value // divisor if value >= 0 else -((divisor - 1 - value) // divisor)


cdef inline int64_t ceil_div(int64_t value, int64_t divisor) noexcept nogil:
    return -floor_div(-value, divisor)


cdef inline int64_t round_up(int64_t value, int64_t multiple) noexcept nogil:
    return ceil_div(value, multiple) * multiple


cdef inline double lane_utilization(double count, int64_t lanes) noexcept nogil:
    # The share of the lanes that `count` values fill, in the vectors that hold them. It is taken as 1 for a count so
    # large that the last vector does not matter, and that might not fit an integer.
    return count / round_up(<int64_t>count, lanes) if 1 <= count < 1e9 else 1


cdef inline int64_t clamp(int64_t value, int64_t low, int64_t high) noexcept nogil:
    return max(low, min(value, high))


cdef inline int64_t gcd(int64_t a, int64_t b) noexcept nogil:
    while b:
        a, b = b, a % b
    return a


cdef inline int64_t range_start(int64_t total, int64_t parts, int64_t part) noexcept nogil:
    # Where a part begins when `total` is divided into parts that differ by at most 1: 10 in 4 parts starts them at
    # 0, 2, 5 and 7. That is total * part // parts, in a form that does not overflow for a large total.
    require(parts > 0)
    return total // parts * part + total % parts * part // parts


cdef inline int64_t balanced_size(int64_t total, int64_t limit, int64_t multiple) noexcept nogil:
    # The size of a chunk, when `total` is divided evenly into the fewest chunks of at most `limit`. The size and the
    # limit are both rounded up to `multiple`. So 100 with a limit of 64 and a multiple of 8 gives 56, not 64.
    return round_up(ceil_div(total, ceil_div(total, round_up(max(limit, 1), multiple))), multiple)


cdef inline int64_t padded_pitch(int64_t size) noexcept nogil:
    # Rounds a row's bytes up to an odd number of lines. Such rows fall into every set of a cache, not into a few.
    return (ceil_div(size, CACHE_LINE) | 1) * CACHE_LINE


cdef inline int64_t add_buffer(int64_t* used, int64_t size) noexcept nogil:
    # Appends a buffer of `size` bytes to scratch that has `used` bytes so far, and returns its offset. Each buffer is
    # whole lines, and has one to spare for vectors that reach past its end.
    require(size >= 0)
    cdef int64_t offset = used[0]
    used[0] += round_up(size, CACHE_LINE) + CACHE_LINE
    return offset
