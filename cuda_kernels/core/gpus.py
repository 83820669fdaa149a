"""What a plan needs to know about a GPU."""

from dataclasses import dataclass, replace

from .errors import CudaError

_STATIC_SHARED = 12 * 1024  # no kernel of the row engine declares more


@dataclass(frozen=True)
class Card:
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_memory: int  # the most that a block can have
    name: str = ""
    memory: int = 0
    driver: int = 13000

    @property
    def arch(self) -> str:
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def largest_cluster(self) -> int:
        return 1 if self.capability < 90 else 16 if self.capability < 110 else 8

    @property
    def overlaps_launches(self) -> bool:
        """Whether programmatic dependent launch works, in graphs too."""
        return self.capability >= 90 and self.driver >= 12030

    @property
    def dynamic_shared_memory(self) -> int:
        return self.shared_memory - _STATIC_SHARED

    @property
    def is_supported(self) -> bool:
        return self.capability >= 75

    def require_supported(self) -> None:
        if not self.is_supported:
            raise CudaError(f"{self.name} is {self.arch}; the kernels need sm_75 (Turing) or later")

    def acting_as(self, other: "Card") -> "Card":
        """Limit this GPU to what an older one can do."""
        if other.capability > self.capability:
            raise ValueError(f"{self.arch} cannot run the code of {other.arch}")
        shared_memory = min(self.shared_memory, other.shared_memory)
        return replace(self, capability=other.capability, shared_memory=shared_memory)


# One GPU of each architecture, for planning without it.
TYPICAL = {
    gpu.arch: gpu
    for gpu in (
        Card(75, 40, 64 << 10),  # T4
        Card(80, 108, 163 << 10),  # A100
        Card(86, 72, 99 << 10),  # A10
        Card(87, 16, 163 << 10),  # Jetson AGX Orin
        Card(89, 142, 99 << 10),  # L40S
        Card(90, 132, 227 << 10),  # H100
        Card(100, 148, 227 << 10),  # B200
        Card(103, 148, 227 << 10),  # B300
        Card(120, 170, 99 << 10),  # RTX 5090
        Card(121, 48, 99 << 10),  # GB10
    )
}
# Other architectures whose cubins a GPU runs, nearest first. Jetson's sm_87 runs only its own.
ALSO_RUNS = {
    "sm_86": ("sm_80",),
    "sm_89": ("sm_86", "sm_80"),
    "sm_103": ("sm_100",),
    "sm_121": ("sm_120",),
}


def typical(arch: str) -> Card:
    gpu = TYPICAL.get("sm_90a" if arch == "sm_90" else arch)
    if gpu is None:
        raise ValueError(f"{arch!r} is not a known architecture; use {', '.join(TYPICAL)}")
    return gpu
