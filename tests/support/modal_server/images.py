"""An image, here, is a Python that can import what its steps install and nothing else.

The packages are links to those that the tests run with, so a package that is missing here fails
the build, and one that an image forgot fails the job.
"""

import functools
import importlib.metadata
import shlex
import sysconfig
import tempfile
import venv
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

# Modal's clusters look up their own address under this name.
SITECUSTOMIZE = """
import socket

_getaddrinfo = socket.getaddrinfo
socket.getaddrinfo = lambda host, *args, **kwargs: _getaddrinfo(
    "::1" if host == "i6pn.modal.local" else host, *args, **kwargs
)
"""
BUILD_TOOLS = {"pip", "wheel", "uv"}


def distributions(steps):
    """What the steps install, with all that it depends on. Raises `PackageNotFoundError`."""
    wanted = [Requirement("modal")]
    for step in "\n".join(steps).replace("\\\n", " ").splitlines():
        if step.startswith("RUN "):
            wanted += filter(None, map(_requirement, _pip_arguments(step)))
    found = set()
    while wanted:
        requirement = wanted.pop()
        for extra in ("", *requirement.extras):
            if (requirement.name, extra) not in found:
                found.add((requirement.name, extra))
                wanted += _dependencies(requirement.name, extra)
    return frozenset(name for name, _ in found)


@functools.cache
def interpreter(names, root):
    prefix = tempfile.mkdtemp(dir=root)
    venv.create(prefix, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    (site_packages / "sitecustomize.py").write_text(SITECUSTOMIZE)
    for name in names:
        installed = importlib.metadata.distribution(name)
        tops = {line.split(",")[0].split("/")[0] for line in installed.read_text("RECORD").split()}
        for top in tops - {"..", "__pycache__"}:
            if not (site_packages / top).is_symlink():
                (site_packages / top).symlink_to(installed.locate_file(top))
    return Path(prefix, "bin", "python")


def _pip_arguments(step):
    return shlex.split(step.partition("pip install")[2].replace("$(command -v python)", ""))


def _requirement(word):
    """None for an option or a URL."""
    try:
        requirement = Requirement(word)
    except InvalidRequirement:
        return None
    return None if requirement.url or requirement.name in BUILD_TOOLS else requirement


@functools.cache
def _dependencies(name, extra):
    listed = map(Requirement, importlib.metadata.requires(name) or ())
    return [r for r in listed if not r.marker or r.marker.evaluate({"extra": extra})]
