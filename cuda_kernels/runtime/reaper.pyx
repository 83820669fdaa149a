"""A thread that lets go of arrays once the GPU is done with them, even if no other call follows.

It starts with the first array that must outlive its call, and sleeps while none waits on work.
"""

import _thread
import atexit
import time

cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t *, int, unsigned)
    int sem_post(sem_t *)
    int sem_wait(sem_t *)

cdef double POLL = 0.02  # seconds

cdef list chores = []  # each returns whether it has more to do later
cdef object thread = None
cdef object working = _thread.RLock()
cdef bint asleep = False, stopping = False
cdef sem_t alarm
sem_init(&alarm, 0, 0)


cdef int add_chore(object chore) except -1:
    chores.append(chore)
    return 0


cdef bint do_chores() except -1:
    """Once this returns, the thread is not halfway through freeing anything either."""
    with working:
        return any([chore() for chore in chores])


cdef int start() except -1:
    global thread
    if thread is None and not stopping:
        import threading  # only now, to keep the package's import short

        thread = threading.Thread(target=run, name="cuda_kernels reaper", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python is exiting, or allows no more threads; later calls tidy up
            pass
    return 0


cdef int remind() except -1:
    """Say that a chore has something to wait for."""
    global asleep
    if asleep:
        asleep = False
        wake()
    return start()


cdef void wake() noexcept nogil:
    """Any thread may call this, even the driver's."""
    sem_post(&alarm)


def run():
    global asleep
    while not stopping:
        asleep = True  # from here on, `remind` is not lost
        try:
            waiting = do_chores()
        except RuntimeError:  # the context is lost, which the program's next call will report
            waiting = False
        if waiting:
            asleep = False
            time.sleep(POLL)
        else:
            with nogil:
                sem_wait(&alarm)


def stop():
    """It must not be inside the driver while that shuts down."""
    global stopping
    stopping = True
    if thread is not None and thread.is_alive():
        wake()
        thread.join()


atexit.register(stop)
