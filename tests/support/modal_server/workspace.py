"""One account's objects, and what a test can see of them and do to them."""

import itertools
import shutil

from tests.support.modal_server.volumes import Volume

_serial = itertools.count(1)


def new_id(prefix):
    return f"{prefix}-{next(_serial)}"


class Workspace:
    def __init__(self, server, folder):
        self.server, self.folder = server, folder
        self.outage = server.outage

        self.secrets = {}
        """By name, each a dict of environment variables. Tests fill it."""
        self.container_env = {}
        self.has_gpus = True
        """While it is false, calls that want GPUs stay in the queue."""

        self.requests = []
        """The name of every request received."""
        self.downloads = []
        """The path of every file read from a volume."""
        self.calls = []
        self.apps, self.functions, self.images, self.mounts = {}, {}, {}, {}
        self.volumes, self.dicts, self.containers, self.blobs = {}, {}, {}, {}

    def volume(self, name):
        """Created if need be."""
        if name not in self.volumes:
            self.volumes[name] = Volume(self.folder / "volumes" / name)
        return self.volumes[name]

    def file(self, path):
        """The committed file at a path that starts with its volume's name."""
        return self.folder / "volumes" / path

    def write(self, path, content):
        """Commit a file, at a path that starts with its volume's name."""
        name, _, inside = str(path).partition("/")
        self.volume(name).write(inside, content)

    @property
    def gpu_calls(self):
        return [call for call in self.calls if call.gpus]

    def close(self):
        for call in self.calls:
            call.terminate()
            call.join()
            print(call.output)  # pytest shows it if the test failed
        shutil.rmtree(self.folder)
