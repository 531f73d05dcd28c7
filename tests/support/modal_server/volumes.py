"""Volumes that show only what was committed. Each container works on a copy of its own."""

import os
import shutil
import time


def _stamps(folder):
    stats = {path.relative_to(folder): path.stat() for path in folder.rglob("*") if path.is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


class Volume:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def path(self, name):
        return self.folder / str(name).lstrip("/")

    def write(self, name, content):
        path = self.path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Listings give whole seconds, and tests act faster than people do.
        modified_at = max(time.time(), path.stat().st_mtime + 1 if path.exists() else 0)
        scratch = self.folder.with_suffix(".partial")
        scratch.write_bytes(content)
        os.utime(scratch, (modified_at, modified_at))
        scratch.replace(path)

    def remove(self, name):
        path = self.path(name)
        shutil.rmtree(path) if path.is_dir() else path.unlink()


class View:
    """A volume as one container sees it."""

    def __init__(self, volume, folder):
        self.volume, self.folder = volume, folder
        shutil.copytree(volume.folder, folder)
        self._committed = _stamps(folder)

    def commit(self):
        """Publish what this container changed. The last writer of a file wins."""
        stamps = _stamps(self.folder)
        for name, stamp in stamps.items():
            if self._committed.get(name) != stamp:
                self.volume.write(name, (self.folder / name).read_bytes())
        for name in self._committed.keys() - stamps.keys():
            self.volume.path(name).unlink(missing_ok=True)
            for parent in name.parents[:-1]:
                emptied = self.volume.path(parent)
                if emptied.is_dir() and not any(emptied.iterdir()):
                    emptied.rmdir()
        self._committed = stamps

    def reload(self):
        self.commit()
        shutil.rmtree(self.folder)
        shutil.copytree(self.volume.folder, self.folder)
        self._committed = _stamps(self.folder)
