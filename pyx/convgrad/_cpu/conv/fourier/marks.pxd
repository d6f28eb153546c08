# A bit for each cell of a pair of tiles, in memory order. A set of `words` words is followed by a spare one.
from libc.stdint cimport int64_t, uint64_t


cdef extern from * nogil:
    int count_ones "__builtin_popcountll"(uint64_t word)
    int trailing_zeros "__builtin_ctzll"(uint64_t word)


cdef inline void mark_run(uint64_t* marks, int64_t first, int64_t count) noexcept nogil:
    cdef int64_t word
    for word in range(first // 64, (first + count + 63) // 64):
        marks[word] |= (~<uint64_t>0 << max(first - 64 * word, 0)) & (
            ~<uint64_t>0 >> max(64 * word + 64 - first - count, 0))


cdef inline uint64_t word_from(const uint64_t* marks, int64_t first) noexcept nogil:
    # The 64 marks from any cell on.
    return marks[first >> 6] >> (first & 63) | marks[(first >> 6) + 1] << 1 << (63 - (first & 63))


cdef inline int64_t next_change(const uint64_t* marks, int64_t cell, int64_t end, bint from_marked) noexcept nogil:
    # The first cell from this one on whose mark is not `from_marked`, or `end`.
    cdef uint64_t others
    while cell < end:
        others = (~marks[cell >> 6] if from_marked else marks[cell >> 6]) >> (cell & 63)
        if others:
            return min(cell + trailing_zeros(others), end)
        cell += 64 - (cell & 63)
    return end


cdef inline bint has_marks(const uint64_t* marks, int64_t words) noexcept nogil:
    return next_change(marks, 0, 64 * words, False) < 64 * words


cdef inline int64_t count_marks(const uint64_t* marks, int64_t words) noexcept nogil:
    cdef int64_t count = 0
    cdef int64_t word
    for word in range(words):
        if marks[word]:
            count += count_ones(marks[word])
    return count


cdef inline uint64_t marked_vectors(uint64_t word, int64_t lanes) noexcept nogil:
    # Keeps one bit, the first, for each vector that has any.
    cdef int64_t reach = 1
    while reach < lanes:
        word, reach = word | word >> reach, 2 * reach
    return word & (~<uint64_t>0 // ((<uint64_t>1 << lanes) - 1))


cdef inline void spread_back(uint64_t* marks, int64_t words, int64_t taps, int64_t step) noexcept nogil:
    # marks[i] = any of marks[i + tap * step]. Each pass doubles the taps that are covered.
    cdef int64_t covered = 1
    cdef int64_t more, word, ahead, shift
    marks[words] = 0
    while covered < taps:
        more = min(covered, taps - covered)
        ahead, shift, covered = more * step // 64, more * step % 64, covered + more
        for word in range(words - ahead):
            marks[word] |= marks[word + ahead] >> shift | marks[word + ahead + 1] << 1 << (63 - shift)


cdef inline void spread_forward(uint64_t* marks, int64_t words, int64_t taps, int64_t step) noexcept nogil:
    # marks[i] = any of marks[i - tap * step]
    cdef int64_t covered = 1
    cdef int64_t more, word, behind, shift
    while covered < taps:
        more = min(covered, taps - covered)
        behind, shift, covered = more * step // 64, more * step % 64, covered + more
        for word in range(words - 1, behind, -1):
            marks[word] |= marks[word - behind] << shift | marks[word - behind - 1] >> 1 >> (63 - shift)
        marks[behind] |= marks[0] << shift
