"""A decoding step beside the memory's limit, and how busy the batch tool keeps the GPU."""

import sys

from ..record import ROOT

sys.path.append(str(ROOT / "examples"))
