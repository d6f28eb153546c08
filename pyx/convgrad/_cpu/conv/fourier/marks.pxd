# A bit for each cell of a pair of tiles, in memory order.
from libc.stdint cimport int64_t, uint64_t


cdef inline void mark_run(uint64_t* marks, int64_t first, int64_t count) noexcept nogil:
    cdef int64_t word
    for word in range(first // 64, (first + count + 63) // 64):
        marks[word] |= (~<uint64_t>0 << max(first - 64 * word, 0)) & (
            ~<uint64_t>0 >> max(64 * word + 64 - first - count, 0))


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
