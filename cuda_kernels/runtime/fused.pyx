"""The call of a fused function: put its arguments in order, and run the op for its settings."""

import numpy

from cpython.ref cimport PyObject

from .call cimport MAX_OPERANDS, Op, active_request
from .views cimport Holder

cdef object MISSING = object()
cdef type DTypeMeta = type(numpy.dtype)  # the type of the type of every dtype


cdef class Caller:
    """The base of `Fused`. Strings, bools and dtypes are settings; each set of them has an op."""

    cdef tuple names, defaults
    cdef Py_ssize_t positional
    cdef dict places, ops
    cdef Op plain

    def __init__(self, tuple names, Py_ssize_t positional, dict defaults):
        if len(names) >= MAX_OPERANDS:
            raise TypeError(f"a fused function takes at most {MAX_OPERANDS - 1} arguments")
        self.names, self.positional, self.ops = names, positional, {}
        self.places = {name: place for place, name in enumerate(names)}
        self.defaults = tuple([defaults.get(name, MISSING) for name in names])

    def __call__(self, *args, out=None, stream=None, **kwargs):
        cdef PyObject *inputs[MAX_OPERANDS]
        cdef Py_ssize_t index = 0
        cdef tuple settings = ()
        cdef tuple values = args
        if kwargs or not len(args) == self.positional == len(self.names):
            values = self.in_order(args, kwargs)
        asked = active_request()
        if asked is not None and asked.tracer is not None and asked.tracer.inlines:
            if out is None and stream is None:
                return self._apply(dict(zip(self.names, values)))  # within another fused function

        for value in values:
            inputs[index] = <PyObject *>value
            if not isinstance(value, Holder) and is_setting(value):
                settings += ((self.names[index], value),)
                inputs[index] = <PyObject *>None
            index += 1
        cdef Op op = self.ops.get(settings) if settings else self.plain
        if op is None:
            op = self.ops[settings] = Op(self._operation(dict(settings)))
            self.plain = self.ops.get(())
        return op.run(inputs, NULL, out, stream)

    cdef tuple in_order(self, tuple args, dict kwargs):
        cdef list values = [*args, *self.defaults[len(args):]]
        cdef bint valid = len(args) <= self.positional
        for name, value in kwargs.items():
            place = self.places.get(name, -1)
            valid &= place >= len(args)
            if valid:
                values[place] = value
        for value in values:
            valid &= value is not MISSING
        if not valid:
            self._signature.bind(*args, **kwargs)  # raises what Python would
        return tuple(values)


cdef inline bint is_setting(object value) except -1:
    return isinstance(value, (str, bool, type)) or type(type(value)) is DTypeMeta
