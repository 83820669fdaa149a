from .devices cimport Device
from .streams cimport Stream
from .views cimport View


cdef View new_view(Device device, tuple shape, int code, size_t size, Stream stream)
cdef View lasting_scratch(Device device, Stream stream, size_t size, size_t zeroed)
