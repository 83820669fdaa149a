cdef int add_chore(object chore) except -1
cdef bint do_chores() except -1
cdef int start() except -1
cdef int remind() except -1
cdef void wake() noexcept nogil
