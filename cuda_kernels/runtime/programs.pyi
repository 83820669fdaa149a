from collections.abc import Sequence

from ..core.contract import Contract
from ..core.plan import Workspace
from .launch import Launch

class Program:
    counters: int
    cleared: int
    scratch: int
    def __init__(
        self,
        launches: Sequence[Launch],
        fields: Sequence[Sequence[tuple[int, str, int]]],
        contract: Contract,
        workspaces: Sequence[Workspace],
    ) -> None: ...
