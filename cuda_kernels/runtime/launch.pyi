from collections.abc import Sequence

from ..core.plan import TensorMap
from ..core.typing import StreamLike
from .devices import Device

class Module:
    def __init__(self, device: Device, cubin: bytes) -> None: ...

class Launch:
    params: bytes
    def __init__(
        self,
        module: Module,
        symbol: str,
        params: bytes,
        grid: tuple[int, int, int],
        block: int,
        *,
        cluster: int = 1,
        shared: int = 0,
        overlap: bool = False,
        maps: Sequence[tuple[TensorMap, int, int]] = (),
        offsets: Sequence[int] = (0,),
    ) -> None: ...
    def cluster_fits(self) -> bool: ...
    def __call__(self, stream: StreamLike | None = None) -> None: ...
