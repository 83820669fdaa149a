"""Zero-copy views of every kind of array, each by its library's quickest route."""

import sys
import warnings

import numpy

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid

from . import handwritten

from . cimport devices, dlpack
from . cimport driver as cu
from .streams cimport LEGACY_HANDLE, capturing

dtypes = handwritten("core.dtypes")

cdef tuple NAMES = dtypes.NAMES
cdef tuple ITEMSIZES = tuple([dtypes.ITEMSIZES[name] for name in NAMES])
cdef dict DLPACK_CODES = {dtypes.DLPACK[name]: code for code, name in enumerate(NAMES)}
cdef int FLOAT32 = NAMES.index("float32"), FLOAT64 = NAMES.index("float64")
cdef int INT64 = NAMES.index("int64")
cdef tuple WHOLE = (int, numpy.integer)
cdef tuple LIBRARY_NAMES = ("", "", "numpy", "cupy", "numba", "torch", "jax", "", "", "numpy")

cdef dict libraries = {}  # by an array's type
cdef dict codes = {}  # by NumPy dtype
# The latest answer from each, which the next array nearly always repeats.
cdef object latest_kind = None, latest_dtype = None
cdef Library latest_library
cdef int latest_code
cdef type Generic = numpy.generic
cdef object cupy_stream = None
cdef dlpack.Exchange *torch_exchange = NULL
cdef tuple torch_types = ()  # those that are known to be plain


@cython.no_gc
cdef class View:
    """Where an array's elements are, and what keeps them there."""

    @property
    def dtype(self):
        return NAMES[self.code]

    @property
    def shape(self):
        return tuple([self.extents[axis] for axis in range(self.ndim)])

    @property
    def strides(self):
        return tuple([self.steps[axis] for axis in range(self.ndim)])

    @property
    def library_name(self):
        return LIBRARY_NAMES[self.library]

    @property
    def is_number(self):
        return self.library == NUMBER

    @property
    def number(self):
        if self.code == FLOAT32:
            return (<float *>&self.ptr)[0]
        value = (<double *>&self.ptr)[0]
        return int(value) if self.code == INT64 else value

    def derive(self, Py_ssize_t offset, str dtype, tuple shape, tuple strides):
        """Return another view of the same memory. The caller keeps it within bounds."""
        cdef View other = self.clone()
        other.ptr += offset
        other.code = NAMES.index(dtype)
        other.place("the view", shape, strides)
        return other

    cdef View clone(self):
        cdef View other = View.__new__(View)
        other.ptr, other.device, other.readonly = self.ptr, self.device, self.readonly
        other.code, other.ndim = self.code, self.ndim
        other.extents, other.steps = self.extents, self.steps
        other.owner, other.memory = self.owner, self.memory
        other.origin, other.stream = self.origin, self.stream
        return other

    cdef int place(self, str label, tuple shape, object strides) except -1:
        """Set the shape and the strides; None means C order."""
        cdef int64_t step = ITEMSIZES[self.code]
        cdef int axis
        self.ndim = checked_ndim(label, len(shape))
        for axis in range(self.ndim - 1, -1, -1):
            self.extents[axis] = shape[axis]
            self.steps[axis] = step if strides is None else <int64_t>strides[axis]
            step *= self.extents[axis] or 1
        return 0

    cdef cu.CUstream home(self) except? NULL:
        """The stream that the owning library works on now, or NULL if it names none."""
        cdef void *stream = NULL
        if self.origin == CUPY:
            stream = <void *><size_t>cupy_stream(self.device).ptr
        elif self.origin == TORCH and torch_exchange != NULL:
            torch_exchange.current_stream(dlpack.CUDA, self.device, &stream)
        elif self.origin == TORCH:
            stream = <void *><size_t>sys.modules["torch"].cuda.current_stream(
                self.device
            ).cuda_stream
        else:
            return self.stream
        return stream if stream != NULL else <void *>LEGACY_HANDLE

    cdef int acquire(self, str label, Stream stream) except -1:
        """Take a DLPack array, which its producer then orders before `stream`."""
        cdef devices.Device device
        if self.device == HOST:
            return read_capsule(self, label, None)
        device = devices.get(self.device)
        with device.scope():
            if not capturing(stream.ptr):
                return read_capsule(self, label, <size_t>stream.ptr)
            # A capture cannot wait for work outside it, so that work must end first.
            read_capsule(self, label, <size_t>device.spare)
            with nogil:
                cu.cuStreamSynchronize(device.spare)
        return 0


cdef class Holder:
    """The base of `DeviceArray`, whose view a call reads without looking an attribute up."""

    def __init__(self, view):
        if not isinstance(view, View) or self._view is not None:
            raise TypeError("make a DeviceArray with to_device(), empty(), zeros() or asarray()")
        self._view = view


cdef int checked_ndim(str label, Py_ssize_t ndim) except -1:
    if not 0 <= ndim <= MAX_DIMS:
        raise ValueError(f"{label} has {ndim} axes; at most {<int>MAX_DIMS} are supported")
    return ndim


cdef int code_of(object dtype, str label) except -1:
    global latest_dtype, latest_code
    if dtype is not latest_dtype:
        code = codes.get(dtype)
        if code is None:
            code = codes[dtype] = NAMES.index(dtypes.of_array(dtype, label))
        latest_code, latest_dtype = code, dtype
    return latest_code


cdef Library classify(object array, str label) except *:
    global cupy_stream, torch_exchange, torch_types
    cdef dlpack.Exchange *exchange
    cdef Library library
    kind = type(array)
    known = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    if ("numpy", "MaskedArray") in known:
        raise TypeError(f"{label} is a masked array; pass its .filled(...)")
    elif ("numpy", "ndarray") in known or ("numpy", "generic") in known:
        library = NUMPY
    elif ("cupy", "ndarray") in known:
        library = CUPY
        cupy_stream = sys.modules["cupy"].cuda.get_current_stream
    elif ("torch", "Tensor") in known:
        library = TORCH
        torch_types = sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter
        capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
        if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
            exchange = <dlpack.Exchange *>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
            if exchange.major == 1 and exchange.tensor_from_object != NULL:
                torch_exchange = exchange
    elif ("jax", "Tracer") in known:
        raise TypeError(
            f"{label} is a JAX tracer; under jax.jit, use cuda_kernels.jax, whose wrap() takes a "
            "project's op"
        )
    elif kind.__module__.partition(".")[0] in ("jax", "jaxlib"):
        library = JAX
    elif ("numba", "DeviceNDArrayBase") in known:
        library = NUMBA
    # Instances of other types may differ from each other, so the answer is not kept.
    elif hasattr(array, "__cuda_array_interface__"):
        return INTERFACE
    elif hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return DLPACK
    elif hasattr(array, "__array_interface__"):
        return HOST_INTERFACE
    else:
        raise TypeError(
            f"{label} is of type {kind.__name__}; it must be an array: NumPy, CuPy, Numba, JAX, "
            "torch, or anything with __dlpack__ or __cuda_array_interface__"
        )
    libraries[kind] = <int>library
    return library


cdef View view_number(object value, bint exact):
    """Return None unless `value` is a real Python or NumPy scalar.

    Its bits are those of a float32, or if `exact` of a float64, whose dtype then says if it is an
    integer.
    """
    if not isinstance(value, (float, int)):
        if not isinstance(value, Generic) or not dtypes.is_number(value):
            return None
    if isinstance(value, bool):
        return None
    cdef View result = View.__new__(View)
    result.library = result.origin = NUMBER
    if exact:
        (<double *>&result.ptr)[0] = <double>value
        result.code = INT64 if isinstance(value, WHOLE) else FLOAT64
    else:
        (<float *>&result.ptr)[0] = <double>value
    return result


cdef View view(object array, tuple labels, Py_ssize_t index):
    """View `array`, which errors call `labels[index]`. A DLPack one still has to be acquired."""
    if isinstance(array, Holder) and (<Holder>array)._view is not None:
        return (<Holder>array)._view
    return view_foreign(array, labels[index])


cdef View view_foreign(object array, str label):
    global latest_kind, latest_library
    cdef Library library = latest_library
    if type(array) is not latest_kind:
        known = libraries.get(type(array))
        library = classify(array, label) if known is None else <Library><int>known
        if known is not None and library != NUMPY:
            latest_kind, latest_library = type(array), library
    cdef View result = View.__new__(View)
    result.library = result.origin = library
    result.owner = array
    if library == CUPY:
        data = array.data
        result.ptr, result.device = data.ptr, data.device_id
        result.code = code_of(array.dtype, label)
        result.place(label, array.shape, None if array._c_contiguous else array.strides)
        check_memory(result, label)
    elif library == TORCH:
        read_torch(result, label)
    elif library == NUMBA or library == INTERFACE:
        read_interface(result, label)
    elif library == NUMPY or library == HOST_INTERFACE:
        if library == HOST_INTERFACE:  # NumPy would make up memory for a null pointer
            interface = array.__array_interface__
            if interface.get("data") in ((0, False), (0, True)) and 0 not in interface["shape"]:
                raise no_memory(label)
        result.owner = array = numpy.asarray(array)
        result.device = HOST
        result.ptr, result.readonly = array.__array_interface__["data"]
        result.code = code_of(array.dtype, label)
        result.place(label, array.shape, array.strides)
    else:
        kind, ordinal = array.__dlpack_device__()
        result.device = device_of(label, kind, ordinal)
        result.readonly = library == JAX
        result.ndim = -1
    return result


cdef int device_of(str label, int kind, int ordinal) except -2:
    if kind == dlpack.CUDA or kind == dlpack.CUDA_MANAGED:
        return ordinal
    if kind == dlpack.CPU or kind == dlpack.CUDA_HOST:
        return HOST
    raise TypeError(f"{label} is on a device of DLPack type {kind}; it must be on CUDA or the host")


cdef int read_interface(View result, str label) except -1:
    cdef int ordinal = 0
    array = result.owner
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"{label} has a mask; only plain arrays are supported")
    result.ptr, result.readonly = interface["data"]
    stream, strides = interface.get("stream"), interface.get("strides")
    if stream == 0:
        raise ValueError(f"{label} gives stream 0 in __cuda_array_interface__, which forbids it")
    if result.library == NUMBA:
        # Its interface can hide the strides of a broadcast array, and the default stream.
        stream, strides = stream or <int>LEGACY_HANDLE, array.strides
    result.stream = <cu.CUstream><size_t>(stream or 0)
    result.code = code_of(dtypes.of_interface(array, interface["typestr"]), label)
    result.place(label, tuple(interface["shape"]), strides)
    check_memory(result, label)
    ordinal = devices.current()
    if result.ptr and cu.cuPointerGetAttribute(
        &ordinal, cu.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, result.ptr
    ):
        raise ValueError(f"{label} points at {result.ptr:#x}, which is not CUDA memory")
    result.device = ordinal
    return 0


cdef int read_torch(View result, str label) except -1:
    cdef dlpack.Tensor tensor
    array = result.owner
    if array.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise TypeError(
            f"{label} requires a gradient; call the op of cuda_kernels.torch, "
            "or pass its .detach(), or call under torch.no_grad()"
        )
    if array.is_neg():
        raise TypeError(f"{label} is a lazily negated tensor; pass its .resolve_neg()")
    if type(array) not in torch_types and is_hollow(array):
        raise no_memory(label)
    try:
        if torch_exchange != NULL:
            torch_exchange.tensor_from_object(<void *>array, &tensor)
        else:
            result.owner = array.detach()
            return read_capsule(result, label, -1 if array.is_cuda else None)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{label} is not a dense tensor in memory: {error}") from None
    return read_tensor(result, label, &tensor)


cdef bint is_hollow(object tensor) except -1:
    """A view of a wrapper subclass adds its offset to the null pointer, and so hides it."""
    if not tensor.numel() or not tensor._python_dispatch:
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            return tensor.data_ptr() in (0, tensor.storage_offset() * tensor.element_size())
    except RuntimeError:
        return True


cdef int read_capsule(View result, str label, object stream) except -1:
    """The capsule is kept unconsumed, so its own destructor calls the deleter, once."""
    cdef dlpack.Tensor *tensor
    cdef dlpack.Versioned *versioned
    try:
        capsule = result.owner.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:
        capsule = result.owner.__dlpack__(stream=stream)
    result.owner = (result.owner, capsule)
    if PyCapsule_IsValid(capsule, "dltensor"):
        tensor = <dlpack.Tensor *>PyCapsule_GetPointer(capsule, "dltensor")
        return read_tensor(result, label, tensor)
    if not PyCapsule_IsValid(capsule, "dltensor_versioned"):
        raise TypeError(f"{label}'s __dlpack__ returned {capsule!r}, not an unused DLPack capsule")
    versioned = <dlpack.Versioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
    if versioned.major != 1:
        raise TypeError(f"{label} speaks DLPack {versioned.major}; version 1 is supported")
    # What is written to a copy never reaches the producer's array.
    result.readonly |= versioned.flags & (dlpack.READ_ONLY | dlpack.COPIED) != 0
    return read_tensor(result, label, &versioned.tensor)


cdef int read_tensor(View result, str label, dlpack.Tensor *tensor) except -1:
    cdef int axis
    code = DLPACK_CODES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    if code is None:
        raise dtypes.unsupported(label, f"DLPack type {tensor.code} of {tensor.bits} bits")
    result.code = code
    result.ptr = 0 if tensor.data == NULL else <size_t>tensor.data + tensor.byte_offset
    result.device = device_of(label, tensor.device_type, tensor.device_id)
    result.ndim = checked_ndim(label, tensor.ndim)
    cdef int64_t itemsize = tensor.bits // 8, step = 1
    for axis in range(result.ndim - 1, -1, -1):
        result.extents[axis] = tensor.shape[axis]
        result.steps[axis] = itemsize * (step if tensor.strides == NULL else tensor.strides[axis])
        step *= tensor.shape[axis] or 1
    return check_memory(result, label)


cdef inline int check_memory(View result, str label) except -1:
    if not result.ptr and 0 not in result.shape:
        raise no_memory(label)
    return 0


cdef no_memory(str label):
    return ValueError(
        f"{label} has no memory: its data pointer is null. Pass a real array, such as a DTensor's "
        ".to_local(); under torch.compile, use cuda_kernels.torch"
    )
