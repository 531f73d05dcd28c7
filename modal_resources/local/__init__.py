"""The local target: jobs are detached processes on this machine, and the store is a folder."""

from modal_resources.local.backend import LocalBackend
from modal_resources.local.store import LocalStore

__all__ = ["LocalBackend", "LocalStore"]
