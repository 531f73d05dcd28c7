"""Runs a command with a network or a disk of its own, where Linux allows that."""

import subprocess
import sys

import pytest

_UNSHARE = ["unshare", "--map-root-user"]
# SIOCSIFFLAGS with IFF_UP, since `ip` is often not installed.
_LOOPBACK_UP = (
    "import fcntl, socket, struct;"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))"
)


def _prefix(option, setup, *arguments):
    prefix = [*_UNSHARE, option, "sh", "-c", f'{setup} && shift 2 && exec "$@"', "sh", *arguments]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs `unshare {option}`, which this machine does not allow")
    return prefix


def only_loopback():
    """A prefix for a command that must reach no network."""
    return _prefix("--net", '"$1" -c "$2"', sys.executable, _LOOPBACK_UP)


def small_disk(folder, size_kib):
    """A prefix for a command that finds an empty disk of that size at `folder`."""
    return _prefix("--mount", 'mount -t tmpfs -o "size=$1k" tmpfs "$2"', str(size_kib), str(folder))
