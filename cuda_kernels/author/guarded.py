"""An array on the GPU with poison around it, between its elements, and in it if it is a result."""

import numpy as np

from ..core import dtypes
from ..core.layout import Layout
from ..runtime.array import DeviceArray, to_device

POISON = 0xFF  # NaN in every float type
BAND = 4096


class Guarded:
    """Laid out as `layout` says, with a band of bytes on either side."""

    def __init__(
        self, layout: Layout, values: np.ndarray | None, poison: int = POISON, band: int = BAND
    ) -> None:
        begin, end = layout.extent
        self.layout, self.start = layout, band - begin // 16 * 16 + layout.misalignment
        self.bytes = np.full(max(self.start + end + band, 1), poison, np.uint8)
        if values is not None:
            self._elements(self.bytes)[...] = values
        self.buffer = to_device(self.bytes)
        view = self.buffer._view.derive(self.start, layout.dtype, layout.shape, layout.strides)
        self.array = DeviceArray(view)

    def _elements(self, buffer: np.ndarray) -> np.ndarray:
        layout, dtype = self.layout, dtypes.numpy_dtype(self.layout.dtype)
        if not layout.nbytes:
            return np.empty(layout.shape, dtype)
        return np.ndarray(layout.shape, dtype, buffer.data, self.start, layout.strides)

    def inspect(self) -> tuple[np.ndarray, int | None]:
        """Return the elements, and where the first other byte that has changed is, from theirs."""
        after = self.buffer.numpy()
        values = self._elements(after).copy()
        self._elements(after)[...] = self._elements(self.bytes)
        changed = after != self.bytes
        return values, int(changed.argmax()) - self.start if changed.any() else None

    def is_unchanged(self) -> bool:
        return np.array_equal(self.buffer.numpy(), self.bytes)
