# The signatures are the same under both majors.
from cuda_kernels_13.ops import *  # noqa: F403
from cuda_kernels_13.ops import __all__ as __all__
