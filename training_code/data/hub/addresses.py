"""Which files an `hf://` address means. A home pins each address when it first meets it."""

import itertools
from pathlib import Path, PurePosixPath

from huggingface_hub import parse_hf_uri
from wcmatch import glob

from training_code.data import listing
from training_code.data.hub import client
from training_code.data.hub.pins import Pinned, pinned
from training_code.data.spec import Pin
from training_code.errors import SpeedrunError


def resolve(address: str, root: Path) -> tuple[Pinned, Pin]:
    try:
        uri = parse_hf_uri(address)
    except ValueError:
        uri = None
    if uri is None or uri.type != "dataset":
        raise SpeedrunError(
            f"{address} is not the address of a data set. "
            "Write it as hf://datasets/OWNER/NAME[@REVISION][/PATH]."
        )
    revision, wanted = uri.revision or "main", path_in(address)
    found = pinned(address, root, lambda: _ask(address, uri.id, revision, wanted))
    return found, Pin(uri.id, revision, found.files[0].revision)


def path_in(address: str) -> PurePosixPath:
    return PurePosixPath(parse_hf_uri(address).path_in_repo)


def _ask(address: str, repo: str, revision: str, wanted: PurePosixPath) -> Pinned:
    is_glob = listing.is_glob(str(wanted))
    if not is_glob and listing.format_of(wanted):
        return Pinned((client.describe(repo, revision, str(wanted)),), ())
    folder = "/".join(itertools.takewhile(lambda part: not listing.is_glob(part), wanted.parts))
    files = {PurePosixPath(f.path): f for f in client.describe_folder(repo, revision, folder)}
    notes: tuple[str, ...] = ()
    if is_glob:
        matches = glob.globfilter(files, str(wanted), flags=glob.GLOBSTAR | glob.DOTGLOB)
        paths = sorted(map(PurePosixPath, matches))
    else:
        paths, notes = listing.in_folder(files, wanted, address)
    if not paths:
        raise SpeedrunError(f"{address} matches no file. Check the pattern.")
    return Pinned(tuple(files[path] for path in paths), notes)
