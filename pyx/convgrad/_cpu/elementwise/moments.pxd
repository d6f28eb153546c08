# A channel's statistics over some of its values.
cdef struct Moments:
    double count, mean, squares


cdef inline void merge_moments(Moments* total, double count, double mean, double squares) noexcept nogil:
    # Chan's update: it adds squared deviations, where a sum of squares would cancel.
    cdef double shift = mean - total.mean
    cdef double share = count / (total.count + count)
    total.squares += squares + shift * shift * total.count * share
    total.mean += shift * share
    total.count += count
