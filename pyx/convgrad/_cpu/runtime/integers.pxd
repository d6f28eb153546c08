# Index arithmetic. Divisors are positive; `//` truncates, as in C.
from libc.stdint cimport int64_t


cdef enum:
    CACHE_LINE = 64  # bytes in a cache line


cdef inline int64_t floor_div(int64_t value, int64_t divisor) noexcept nogil:
    if divisor == 1:
        return value
    return value // divisor if value >= 0 else -((divisor - 1 - value) // divisor)


cdef inline int64_t ceil_div(int64_t value, int64_t divisor) noexcept nogil:
    return -floor_div(-value, divisor)


cdef inline int64_t round_up(int64_t value, int64_t multiple) noexcept nogil:
    return ceil_div(value, multiple) * multiple


cdef inline double lane_utilization(double count, int64_t lanes) noexcept nogil:
    # Of the lanes of the vectors that hold so many values.
    return count / round_up(<int64_t>count, lanes) if 1 <= count < 1e9 else 1


cdef inline int64_t clamp(int64_t value, int64_t low, int64_t high) noexcept nogil:
    return max(low, min(value, high))


cdef inline int64_t gcd(int64_t a, int64_t b) noexcept nogil:
    while b:
        a, b = b, a % b
    return a


cdef inline int64_t range_start(int64_t total, int64_t parts, int64_t part) noexcept nogil:
    # Where a part begins when `total` is dealt into parts that differ by at most 1.
    return total // parts * part + total % parts * part // parts


cdef inline int64_t balanced_size(int64_t total, int64_t limit, int64_t multiple) noexcept nogil:
    # The size, a multiple of `multiple`, that cuts `total` evenly into the fewest parts of about `limit` at most.
    return round_up(ceil_div(total, ceil_div(total, round_up(max(limit, 1), multiple))), multiple)


cdef inline int64_t padded_pitch(int64_t size) noexcept nogil:
    # Rows an odd number of lines apart fall into every set of a cache, not into a few.
    return (ceil_div(size, CACHE_LINE) | 1) * CACHE_LINE


cdef inline int64_t add_buffer(int64_t* used, int64_t size) noexcept nogil:
    # The offset of the next `size` bytes of scratch, with a spare line for vectors that read past them.
    cdef int64_t offset = used[0]
    used[0] += round_up(size, CACHE_LINE) + CACHE_LINE
    return offset
