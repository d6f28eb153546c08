"""Notices when other work holds the cores, so that a caller's short passes do without their team for a while.

A pass ends only when its last thread does, and one that has lost its core is away for milliseconds. Each caller keeps
a balance of the seconds that its team has saved it. Once that is spent it works alone, and then tries again: soon
after one loss, and after several so late that the losses are a small share of the time.
"""


cdef extern from * nogil:
    """
    static _Thread_local double balance, alone_until, alone_per_lost;
    """
    double balance, alone_until, alone_per_lost

cdef double MAX_SAVED = 0.01  # which pays for the odd delay on an idle machine
cdef double ADVANCE = 0.0005  # which pays for waking the team
cdef double MAX_ALONE_PER_LOST = 48
cdef double LONGEST_ALONE = 1


cdef bint is_crowded(double now) noexcept nogil:
    return now < alone_until


cdef void note_pass(double now, double saved) noexcept nogil:
    # `saved` is the time that the threads computed, less the time that the pass took.
    global balance, alone_until, alone_per_lost
    balance = min(balance + saved, MAX_SAVED)
    if balance == MAX_SAVED:
        alone_per_lost = 0
    elif balance < -ADVANCE:
        alone_per_lost = min(2 * alone_per_lost + 1, MAX_ALONE_PER_LOST)
        alone_until = now + min(-balance * alone_per_lost, LONGEST_ALONE)
        balance = 0


def crowded_at(double now):
    """For tests. Times are those of time.monotonic."""
    return is_crowded(now)


def pretend_pass(double now, double saved):
    """For tests: as if a pass of this thread had ended then."""
    note_pass(now, saved)
