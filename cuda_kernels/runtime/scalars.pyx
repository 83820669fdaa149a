"""Check an op's scalar arguments, and turn each into what its kernel takes."""

from numbers import Integral, Real

import numpy

from cpython.ref cimport PyObject
from cpython.tuple cimport PyTuple_GetItem, PyTuple_Size
from libc.math cimport NAN

from . import handwritten

dtypes = handwritten("core.dtypes")


cdef wrong_type(str op, str name, object value, str accepted):
    if hasattr(value, "_as_scalar"):
        value._as_scalar(op, name, None)  # raises
    return TypeError(f"{op}: {name} is of type {type(value).__name__}; it must be {accepted}")


cdef float any_real(str op, str name, object value, double least, bint optional) except? -1:
    if value is None and optional:
        return NAN
    elif hasattr(value, "_as_scalar"):  # within `fuse`
        return value._as_scalar(op, name, least)
    elif isinstance(value, bool) or not (isinstance(value, Real) or dtypes.is_number(value)):
        raise wrong_type(op, name, value, "a number on the host")
    elif not isinstance(value, int):
        value = float(value)
    if not least <= value <= LARGEST:
        bound = "" if least == -LARGEST else f" and at least {least}"
        raise ValueError(f"{op}: {name} is {value}; it must be finite in float32{bound}")
    return value


cdef long long integer(str op, str name, object value) except? -1:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise wrong_type(op, name, value, "an integer")
    try:
        return value
    except OverflowError:
        raise ValueError(f"{op}: {name} is {value}; it must fit in 64 bits") from None


cdef long long flag(str op, str name, object value) except -1:
    if value is not True and value is not False and not isinstance(value, numpy.bool_):
        accepted = "True or False"
        if isinstance(value, str):  # as torch's approximate="tanh" or "none"
            accepted += f", so write {name}={value.lower() not in ('none', 'false', '')}"
        raise wrong_type(op, name, value, accepted)
    return 1 if value else 0


cdef long long size(str op, str name, object value, bint optional) except -1:
    if value is None and optional:
        return 0
    cdef long long number = integer(op, name, value)
    if number < 1:
        raise ValueError(f"{op}: {name} is {value}; it must be at least 1")
    return number


cdef inline Py_ssize_t place_of(object value, tuple choices) except -2:
    """By identity, which finds None and any literal, or else -1."""
    cdef Py_ssize_t index = PyTuple_Size(choices) - 1
    while index >= 0 and PyTuple_GetItem(choices, index) != <PyObject *>value:
        index -= 1
    return index


cdef long long choice(str op, str name, object value, tuple choices) except -1:
    cdef Py_ssize_t place = place_of(value, choices)
    if place >= 0:
        return place
    if not isinstance(value, str) and not (value is None and None in choices):
        raise wrong_type(op, name, value, f"one of {choices}")
    if value not in choices:
        raise ValueError(f"{op}: {name} is {value!r}; it must be one of {choices}")
    return choices.index(value)


cdef long long dtype(str op, str name, object value, tuple choices) except -1:
    cdef Py_ssize_t place = place_of(value, choices)
    if place >= 0:
        return place
    if type(value) is not str or value not in choices:
        value = dtypes.named(value, f"{op}: {name}", [each for each in choices if each])
    return choices.index(value)
