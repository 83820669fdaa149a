"""Functions with no generated wrapper, whose arguments are known only at run time."""

import numpy

from cpython.ref cimport PyObject

from . import handwritten

from . cimport scalars as check
from .call cimport Op, active_request
from .programs cimport MAX_OPERANDS, MAX_SCALARS
from .scalars cimport Scalar
from .views cimport Holder

cdef object MISSING = object()
cdef type DTypeMeta = type(numpy.dtype)  # the type of the type of every dtype


cdef class Arguments:
    """Puts a call's arguments in order. A subclass has a `__name__` and a `_signature`."""

    cdef tuple names, defaults
    cdef Py_ssize_t positional
    cdef dict places

    def __init__(self, tuple names, Py_ssize_t positional, dict defaults):
        self.names, self.positional = names, positional
        self.places = {name: place for place, name in enumerate(names)}
        self.defaults = tuple([defaults.get(name, MISSING) for name in names])

    cdef tuple in_order(self, tuple args, dict kwargs):
        if not kwargs and len(args) == self.positional == len(self.names):
            return args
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
            for name in kwargs.keys() - self.places.keys():
                raise handwritten("core.errors").unknown_keyword(self.__name__, name)
            self._signature.bind(*args, **kwargs)  # raises what Python would
        return tuple(values)


cdef class Loaded(Arguments):
    """Does by a table what a generated wrapper does."""

    cdef readonly object operation
    cdef Op op
    cdef tuple inputs, rules

    def __init__(self, operation, tuple names, Py_ssize_t positional, dict defaults):
        Arguments.__init__(self, names, positional, defaults)
        self.operation, self.op = operation, Op(operation)
        self.op.setup()  # refuses more than a call has room for
        self.inputs = tuple([self.places[name] for name in operation.input_names])
        self.rules = tuple([
            (
                self.places[each.name], operation.name, each.name, each.kind,
                -check.LARGEST if each.least is None else each.least, each.optional, each.choices,
            )
            for each in operation.scalars
        ])

    def __call__(self, *args, out=None, stream=None, **kwargs):
        cdef PyObject *inputs[MAX_OPERANDS]
        cdef Scalar scalars[MAX_SCALARS]
        cdef Py_ssize_t index, place
        cdef tuple values = self.in_order(args, kwargs)
        for index, place in enumerate(self.inputs):
            value = values[place]
            inputs[index] = <PyObject *>value
        for index, (place, op, name, kind, least, optional, choices) in enumerate(self.rules):
            value = values[place]
            if kind == "real":
                scalars[index].real = check.real(op, name, value, least, optional)
            elif kind == "integer":
                scalars[index].integer = check.integer(op, name, value)
            elif kind == "size":
                scalars[index].integer = check.size(op, name, value, optional)
            elif kind == "flag":
                scalars[index].integer = check.flag(op, name, value)
            elif kind == "choice":
                scalars[index].integer = check.choice(op, name, value, choices)
            else:
                scalars[index].integer = check.dtype(op, name, value, choices)
        return self.op.run(inputs, scalars, out, stream)


cdef class Caller(Arguments):
    """The base of `Fused`. Strings, bools and dtypes are settings; each set of them has an op."""

    cdef dict ops
    cdef Op plain

    def __init__(self, tuple names, Py_ssize_t positional, dict defaults):
        if len(names) >= MAX_OPERANDS:
            raise TypeError(f"a fused function takes at most {MAX_OPERANDS - 1} arguments")
        Arguments.__init__(self, names, positional, defaults)
        self.ops = {}

    def __call__(self, *args, out=None, stream=None, **kwargs):
        cdef PyObject *inputs[MAX_OPERANDS]
        cdef Py_ssize_t index = 0
        cdef tuple settings = ()
        cdef tuple values = self.in_order(args, kwargs)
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


cdef inline bint is_setting(object value) except -1:
    return isinstance(value, (str, bool, type)) or type(type(value)) is DTypeMeta
