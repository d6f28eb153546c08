# Marks are a bitset with one bit for each cell of a pair of tiles, in memory order: cell i is bit i % 64 of word i /
# 64. A set of `words` words is followed by a spare one, so that a shift may read past its end.
#
# A shift by 64 is undefined in C. So where a count may be 64, `x << (64 - n)` is written `x << 1 << (63 - n)`.
from libc.stdint cimport int64_t, uint64_t


cdef extern from * nogil:
    int count_ones "__builtin_popcountll"(uint64_t word)
    int trailing_zeros "__builtin_ctzll"(uint64_t word)

cdef enum:
    WORD_BITS = 64  # the SIMD kernels that set or read marks take a multiple of this many cells
    LOG2_WORD_BITS = 6
    LAST_BIT = WORD_BITS - 1


cdef inline int64_t word_of(int64_t cell) noexcept nogil:
    return cell >> LOG2_WORD_BITS


cdef inline int64_t bit_of(int64_t cell) noexcept nogil:
    return cell & LAST_BIT


cdef inline void mark_run(uint64_t* marks, int64_t first, int64_t count) noexcept nogil:
    cdef uint64_t ones = ~<uint64_t>0
    cdef int64_t word, bits_before, bits_after
    for word in range(word_of(first), word_of(first + count + LAST_BIT)):
        bits_before, bits_after = max(first - WORD_BITS * word, 0), max(WORD_BITS * (word + 1) - first - count, 0)
        marks[word] |= (ones << bits_before) & (ones >> bits_after)


cdef inline uint64_t word_from(const uint64_t* marks, int64_t first) noexcept nogil:
    # The 64 marks from any cell on.
    return marks[word_of(first)] >> bit_of(first) | marks[word_of(first) + 1] << 1 << (LAST_BIT - bit_of(first))


cdef inline int64_t next_change(const uint64_t* marks, int64_t cell, int64_t end, bint from_marked) noexcept nogil:
    # The first cell from this one on whose mark is not `from_marked`, or `end`.
    cdef uint64_t others
    while cell < end:
        others = (~marks[word_of(cell)] if from_marked else marks[word_of(cell)]) >> bit_of(cell)
        if others:
            return min(cell + trailing_zeros(others), end)
        cell += WORD_BITS - bit_of(cell)
    return end


cdef inline bint has_marks(const uint64_t* marks, int64_t words) noexcept nogil:
    return next_change(marks, 0, WORD_BITS * words, False) < WORD_BITS * words


cdef inline int64_t count_marks(const uint64_t* marks, int64_t words) noexcept nogil:
    cdef int64_t count = 0
    cdef int64_t word
    for word in range(words):
        if marks[word]:
            count += count_ones(marks[word])
    return count


cdef inline uint64_t marked_vectors(uint64_t word, int64_t lanes) noexcept nogil:
    # Keeps one bit, the lowest, for each vector that has any. With 4 lanes, 0110 0000 1000 becomes 0001 0000 0001.
    cdef uint64_t first_lanes = ~<uint64_t>0 // ((<uint64_t>1 << lanes) - 1)
    cdef int64_t reach = 1
    while reach < lanes:
        word, reach = word | word >> reach, 2 * reach
    return word & first_lanes


cdef inline void spread_back(uint64_t* marks, int64_t words, int64_t taps, int64_t step) noexcept nogil:
    # A binary dilation: marks[i] = any of marks[i + tap * step]. Each round doubles the taps that are covered.
    cdef int64_t covered = 1
    cdef int64_t more, word, ahead, shift
    marks[words] = 0
    while covered < taps:
        more = min(covered, taps - covered)
        ahead, shift, covered = word_of(more * step), bit_of(more * step), covered + more
        for word in range(words - ahead):
            marks[word] |= marks[word + ahead] >> shift | marks[word + ahead + 1] << 1 << (LAST_BIT - shift)


cdef inline void spread_forward(uint64_t* marks, int64_t words, int64_t taps, int64_t step) noexcept nogil:
    # The same the other way: marks[i] = any of marks[i - tap * step].
    cdef int64_t covered = 1
    cdef int64_t more, word, behind, shift
    while covered < taps:
        more = min(covered, taps - covered)
        behind, shift, covered = word_of(more * step), bit_of(more * step), covered + more
        for word in range(words - 1, behind, -1):
            marks[word] |= marks[word - behind] << shift | marks[word - behind - 1] >> 1 >> (LAST_BIT - shift)
        marks[behind] |= marks[0] << shift
