cdef struct Traffic:
    int launching  # threads that are within a launch
    unsigned launches


cdef Traffic traffic

cdef void make_way() noexcept
