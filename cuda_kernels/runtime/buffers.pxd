from .devices cimport Device
from .streams cimport Stream
from .views cimport View


cdef View new_view(Device device, tuple shape, int code, size_t size, Stream stream)
