"""Notices when other work holds the cores, so that a caller's short passes run on one thread for a while.

A pass ends only when its last thread does, and a thread that has lost its core is away for milliseconds. So each
calling thread keeps a balance of the seconds that its team has saved it, and backs off exponentially when the balance
goes negative. It then runs alone for 1, 3, 7, 15, ... times what it has just lost, before it tries the team again. That
is soon after one loss, and after several so late that the losses are a small share of the time.
"""


cdef extern from * nogil:
    """
    static _Thread_local double balance, alone_until, backoff;
    """
    double balance  # seconds that the team has saved since the last loss, up to MAX_BALANCE
    double alone_until  # the time, on the monotonic clock, before which short passes use no team
    double backoff  # seconds to run alone for each second lost

# Tuning values, in seconds but for MAX_BACKOFF.
cdef double MAX_BALANCE = 0.01  # enough to absorb the odd delay on an idle machine
cdef double TOLERATED_LOSS = 0.0005  # enough to absorb the waking of the team
cdef double MAX_BACKOFF = 48
cdef double MAX_TIME_ALONE = 1


cdef bint is_contended(double now) noexcept nogil:
    return now < alone_until


cdef void note_pass(double now, double saved) noexcept nogil:
    # Records a pass that this thread's team ended at `now`. `saved` is the seconds that all of its threads computed,
    # less the seconds that it took.
    global balance, alone_until, backoff
    balance = min(balance + saved, MAX_BALANCE)
    if balance == MAX_BALANCE:
        backoff = 0
    elif balance < -TOLERATED_LOSS:
        backoff = min(2 * backoff + 1, MAX_BACKOFF)
        alone_until = now + min(-balance * backoff, MAX_TIME_ALONE)
        balance = 0


def crowded_at(double now):
    """For tests. Times are those of time.monotonic."""
    return is_contended(now)


def pretend_pass(double now, double saved):
    """For tests: as if a pass of this thread had ended then."""
    note_pass(now, saved)
