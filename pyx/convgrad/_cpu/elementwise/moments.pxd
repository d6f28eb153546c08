from libc.stdint cimport int64_t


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


cdef inline void merge_cuts(Moments* moments, int64_t cuts, int64_t channels) noexcept nogil:
    # `moments` is [cut][channel]. The first cut ends up with the whole's.
    cdef const Moments* part
    cdef int64_t cut, channel
    for cut in range(1, cuts):
        for channel in range(channels):
            part = &moments[cut * channels + channel]
            if part.count:
                merge_moments(&moments[channel], part.count, part.mean, part.squares)
