"""A node's place in its cluster."""

import ipaddress
from dataclasses import dataclass, field
from typing import Protocol

from training_code.runs.jobs import Job


class Mailbox(Protocol):
    """Messages that every node can read, since nodes may not share files.

    It starts empty. If it has an outage, it delays messages and does not raise. Reading raises
    once another node is known to have failed.
    """

    def get(self, key: str, /) -> str | None: ...

    def __setitem__(self, key: str, value: str, /) -> None: ...


class Inbox(Protocol):
    """Where clients leave further jobs for a warm worker. Node 0 reads it."""

    closed: bool

    def take(self, *, last_call: bool) -> Job | None:
        """The next job, if one has come. If none has at the last call, it closes."""


@dataclass(frozen=True, kw_only=True)
class Node:
    rank: int = 0
    addresses: tuple[str, ...] = ("127.0.0.1",)
    """Every node's IP address, by rank. Ray needs IPv4."""
    mailbox: Mailbox = field(default_factory=dict[str, str])

    @property
    def on_loopback(self) -> bool:
        """Whether the whole cluster is one machine, whose cores and GPUs its nodes divide."""
        return ipaddress.ip_address(self.addresses[0]).is_loopback
