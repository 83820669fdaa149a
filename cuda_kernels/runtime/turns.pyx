"""Threads that do little but launch kernels take turns of many launches each.

A launch may block, so it releases the GIL. Handing that to a waiting thread costs several times
the launch. So a thread that keeps finding another within a launch sleeps while the others are busy,
as it would on the GIL itself if that were not released.
"""

from posix.unistd cimport usleep

cdef enum:
    NAP = 100  # microseconds, for each thread that sleeps
    MOST_SLEEPERS = 16  # that count
    NAPS = 8  # in a sleep
    GLANCE = 50  # microseconds, in which busy threads make a few launches
    PATIENCE = 64  # meetings to put up with, at first and after a sleep that was in vain

cdef int sleeping = 0, patience = PATIENCE


cdef bint others_are_busy() noexcept nogil:
    cdef unsigned before = (<volatile unsigned *>&traffic.launches)[0]
    usleep(GLANCE)
    return (<volatile unsigned *>&traffic.launches)[0] - before > 2


cdef void make_way() noexcept:
    """Call before a launch's work, if another thread is within one."""
    global sleeping, patience
    if patience:
        patience -= 1
        return
    sleeping += 1
    cdef int naps = 0, nap = NAP * min(sleeping, <int>MOST_SLEEPERS)
    with nogil:
        while naps < NAPS and others_are_busy():
            usleep(nap)
            naps += 1
    sleeping -= 1
    if not naps and not sleeping:
        patience = PATIENCE
