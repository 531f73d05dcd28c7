"""Runs one node's share of a launch, the same way here and in a Modal container."""

from modal_resources.supervisor.launchers import RAY_DASHBOARD_PORT
from modal_resources.supervisor.node import Mailbox, Node
from modal_resources.supervisor.protocol import supervise

__all__ = ["RAY_DASHBOARD_PORT", "Mailbox", "Node", "supervise"]
