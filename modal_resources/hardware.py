"""The machines that a job asks for."""

from dataclasses import dataclass
from typing import Literal

Target = Literal["local", "modal"]
Launcher = Literal["torchrun", "ray"]


@dataclass(frozen=True, kw_only=True)
class Hardware:
    target: Target
    device: str
    """A GPU's type, or the processor's name and cores."""
    memory_gib: float | None = None
    """Of one GPU. None on CPUs."""
    procs: int = 1
    """Ranks on each node."""
    nodes: int = 1
    launcher: Launcher = "torchrun"

    @property
    def ranks(self) -> int:
        return self.procs * self.nodes

    @property
    def on_gpu(self) -> bool:
        return self.memory_gib is not None

    def __str__(self) -> str:
        nodes = f" on {self.nodes} nodes" if self.nodes > 1 else ""
        if self.on_gpu:
            return f"{self.ranks} x {self.device}{nodes}"
        return f"{self.device}, {self.ranks} rank{'s' * (self.ranks > 1)}{nodes}"
