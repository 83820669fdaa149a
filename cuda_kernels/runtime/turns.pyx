"""Threads that do little but launch kernels take turns of many launches each.

A launch may block, so it releases the GIL. Handing that to a waiting thread costs several times
the launch. So a thread that keeps finding another within a launch sleeps, as it would on the GIL
itself if it were not released.
"""

from posix.unistd cimport usleep

cdef enum:
    TURN = 250  # microseconds
    MOST_TURNS = 20  # that one sleep lasts: Python's own switch interval
    BUSY = 30  # microseconds from launch to launch, up to which a turn was well used
    PATIENCE = 256  # meetings to put up with, after a turn that was not

cdef int sleeping = 0, patience = 16


cdef void make_way() noexcept:
    """Call before a launch's work, if another thread is within one."""
    global sleeping, patience
    if patience:
        patience -= 1
        return
    sleeping += 1
    cdef unsigned before = traffic.launches, microseconds = TURN * min(sleeping, <int>MOST_TURNS)
    with nogil:
        usleep(microseconds)
    sleeping -= 1
    if traffic.launches - before < microseconds // BUSY:
        patience = PATIENCE
