"""Files on the hub, at a pinned revision, retried and verified.

The hub's client downloads whole files, but checks only their size. Listings and ranges use just its
session: its listing has no timeout, and its file system trusts that a mirror obeys `Range`.
"""

import json
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    parse_ratelimit_headers,
)

from training_code.data.spec import HubFile
from training_code.errors import PassingError, SpeedrunError, UnavailableError
from training_code.retries import wait_out
from training_code.runs.files import publishing

# Xet's errors do not say whether they pass, as HTTP's statuses do.
constants.HF_HUB_DISABLE_XET = True
# A download reports, and so can be interrupted, once a chunk.
constants.DOWNLOAD_CHUNK_SIZE = 2**18

_TRIES = 6
_WINDOW_S = 300
"""The hub counts requests over this long, so no longer wait is of use."""
_TIMEOUT_S = 30.0
_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

T = TypeVar("T")

OnBytes = Callable[[int], None]
"""Called with how many bytes of a file have arrived."""


class RangeIgnoredError(Exception):
    """The server would send all that comes before the wanted bytes."""


def describe(repo: str, revision: str, name: str) -> HubFile:
    """What the hub says of a file: its commit, its size and its hash."""
    url = _url(repo, revision, name)
    what = f"hf://datasets/{repo}@{revision}/{name}"
    reply = _retrying(partial(hf.get_hf_file_metadata, url, timeout=_TIMEOUT_S), what)
    size, digest = reply.size, (reply.etag or "").lower()
    if size is None:  # the client stops at a small file's redirect, which has only the hash
        length = _retrying(partial(_ask, "HEAD", url), what).headers.get("Content-Length", "")
        size = int(length) if length.isdecimal() else None
    if size is None or not _DIGEST.fullmatch(digest):
        raise SpeedrunError(
            f"{_endpoint()} gives no size and hash for {what}, so a download cannot be verified. "
            "Set HF_ENDPOINT to another mirror, or unset it."
        )
    pinned = revision if re.fullmatch(r"[0-9a-f]{40}", revision) else reply.commit_hash
    return HubFile(repo, pinned or revision, name, size, digest)


def describe_folder(repo: str, revision: str, folder: str) -> list[HubFile]:
    """Every file below a folder, at the commit that `revision` names now."""
    what = f"hf://datasets/{repo}@{revision}/{folder}"
    info = partial(hf.HfApi(_endpoint()).dataset_info, repo, revision=revision, timeout=_TIMEOUT_S)
    commit = _retrying(info, what).sha or revision
    place = "/".join(quote(part, safe="") for part in (commit, folder) if part)
    url: str | None = f"{_endpoint()}/api/datasets/{repo}/tree/{place}?recursive=true"
    files = []
    while url:
        entries, url = _retrying(partial(_page, url), what)
        for entry in (entry for entry in entries if entry["type"] == "file"):
            digest = (entry.get("lfs") or entry)["oid"]
            # A gated set lists stars for hashes. Asking for the file gives the hash or the refusal.
            files.append(
                HubFile(repo, commit, entry["path"], entry["size"], digest)
                if _DIGEST.fullmatch(digest)
                else describe(repo, commit, entry["path"])
            )
    return files


def model_commit(repo: str) -> str:
    url = f"{_endpoint()}/{quote(repo)}/resolve/main/config.json"
    ask = partial(hf.get_hf_file_metadata, url, timeout=_TIMEOUT_S)
    return _retrying(ask, f"the model {repo}").commit_hash or "main"


def current_commit(repo: str, branch: str) -> str | None:
    """None if the hub does not say at once. Nothing waits for this, since pinned data is usable."""
    unusable = ImportError, ValueError  # a SOCKS proxy, or a reply that is not JSON
    with suppress(OfflineModeIsEnabled, HfHubHTTPError, httpx2.RequestError, *unusable):
        return hf.HfApi(_endpoint()).dataset_info(repo, revision=branch, timeout=5).sha
    return None


def download(repo: str, revision: str, name: str, to: Path) -> Path:
    """One file of a data set. A copy that is already at `to` is kept if it has the hub's hash."""
    return fetch(describe(repo, revision, name), to)


def fetch(
    file: HubFile, to: Path, on_bytes: OnBytes = lambda _: None, repo_type: str = "dataset"
) -> Path:
    """Download a whole file, unless it is at `to`. It appears there only with the hub's hash."""
    what = f"hf://{repo_type}s/{file.repo}@{file.revision}/{file.path}"

    def attempt(folder: str) -> Path:
        try:
            path = hf.hf_hub_download(
                file.repo,
                file.path,
                repo_type=repo_type,
                revision=file.revision,
                local_dir=folder,
                force_download=True,
                endpoint=_endpoint(),
                tqdm_class=partial(_Progress, on_bytes),  # type: ignore[call-overload]
            )
        except ValueError as error:  # the client wraps a fault of its first request in one
            raise error.__cause__ or SpeedrunError(f"Cannot fetch {what}: {error}") from None
        except HfHubHTTPError as error:
            if error.response.status_code == 429:  # the client has waited that out, six times
                raise UnavailableError(str(_meaning(error.response, what))) from None
            raise
        if not file.matches(Path(path)):
            raise PassingError("its content does not have the published hash")
        return Path(path)

    if not file.matches(to):
        with publishing(to) as new, tempfile.TemporaryDirectory(".partial", ".", to.parent) as tmp:
            _retrying(partial(attempt, tmp), what).replace(new)
    return to


def read_range(file: HubFile, start: int, stop: int) -> bytes:
    """Part of a file. No hash covers a part, so it is read twice and the two must agree."""
    url = _url(file.repo, file.revision, file.path)
    headers = _headers() | {"Range": f"bytes={start}-{stop - 1}"}

    def read() -> bytes:
        with hf.get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_S) as reply:
            hf_raise_for_status(reply)
            if start and not reply.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                raise RangeIgnoredError
            part = next(reply.iter_bytes(stop - start), b"")
        if len(part) < stop - start:
            raise PassingError(f"it ends before its {file.size_bytes:,} bytes")
        return part

    def attempt() -> bytes:
        if (part := read()) != read():
            raise PassingError("two reads of the same bytes differ")
        return part

    return _retrying(attempt, file.address)


class _Progress(AbstractContextManager["_Progress"]):
    """As much of a progress bar as the client uses."""

    def __init__(self, on_bytes: OnBytes, **_: object) -> None:
        self._on_bytes, self._done_bytes = on_bytes, 0

    def update(self, count: int) -> None:
        self._done_bytes += count
        self._on_bytes(self._done_bytes)

    def __exit__(self, *_: object) -> None:
        pass


def _retrying(attempt: Callable[[], T], what: str) -> T:
    """Call `attempt` until it works, while its failure is of a kind that passes."""

    try:
        hf.get_session()
    except (ImportError, ValueError) as error:  # httpx2 needs a package for SOCKS 5, and has no 4
        raise SpeedrunError(
            f"Cannot fetch {what} through the proxy in all_proxy or https_proxy: "
            f"{str(error).partition('. ')[0]}. Name an HTTP proxy there, or a socks5:// one after "
            "`pip install socksio`."
        ) from None

    def translated() -> T:
        try:
            return attempt()
        except OfflineModeIsEnabled:
            raise SpeedrunError(f"Cannot fetch {what}: unset HF_HUB_OFFLINE.") from None
        except HfHubHTTPError as error:
            raise _meaning(error.response, what) from None
        except (httpx2.RequestError, json.JSONDecodeError, OSError) as error:
            if getattr(error, "errno", None):  # of the disk. The client's own OSErrors have none
                raise
            raise PassingError(str(error) or type(error).__name__) from None

    try:
        return wait_out(translated, _TRIES)
    except UnavailableError as last:
        raise UnavailableError(
            f"Could not fetch {what} from {_endpoint()} in {_TRIES} tries: "
            f"{str(last).rstrip('.')}. Check the connection and HF_ENDPOINT, then run this again. "
            "Files that are already verified are kept."
        ) from None


def _meaning(reply: httpx2.Response, what: str) -> SpeedrunError:
    status, headers = reply.status_code, reply.headers
    cause = f"status {status}"
    if said := headers.get("X-Error-Message", "").rstrip("."):
        cause += f", {said}"
    if status == 403 and not re.search("/api/|/resolve/", reply.url.path):
        # The hub agreed, and the next try gets a newly signed address.
        return PassingError(f"{cause} from the file store at {reply.url.host}")
    if status == 429:
        cause += ". HF_TOKEN raises the hub's rate limit"
    if status >= 500 or status in (408, 416, 429):  # at 416, a mirror's copy is still incomplete
        return PassingError(cause, _asked_wait_s(headers))
    if headers.get("X-Error-Code") == "GatedRepo":
        return SpeedrunError(
            f"{what} is gated ({cause}). Ask for access on its page at {_endpoint()}, "
            "then set HF_TOKEN or run `hf auth login`."
        )
    # Without a token, the hub says 401 of a missing repository, as it does of a private one.
    verb = {401: "does not have or does not show", 404: "does not have"}.get(status, "refuses")
    return SpeedrunError(
        f"{_endpoint()} {verb} {what} ({cause}). Check the address and its revision. "
        "For private data, set HF_TOKEN or run `hf auth login`."
    )


def _asked_wait_s(headers: httpx2.Headers) -> float:
    after, limit = headers.get("Retry-After", ""), parse_ratelimit_headers(headers)
    asked_s = min(float(after), _WINDOW_S) if after.isdecimal() else 0.0
    if limit and limit.remaining == 0:  # every reply has this header, whatever its cause
        return max(asked_s, min(limit.reset_in_seconds, _WINDOW_S) + 1)  # it may be rounded down
    return asked_s


def _page(url: str) -> tuple[list[dict[str, Any]], str | None]:
    reply = _ask("GET", url)
    return reply.json(), reply.links.get("next", {}).get("url")


def _ask(method: str, url: str) -> httpx2.Response:
    reply = hf.get_session().request(method, url, headers=_headers(), timeout=_TIMEOUT_S)
    hf_raise_for_status(reply)
    return reply


def _headers() -> dict[str, str]:
    return build_hf_headers() | {"Accept-Encoding": "identity"}


def _endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", constants.ENDPOINT).rstrip("/")


def _url(repo: str, revision: str, name: str) -> str:
    return hf.hf_hub_url(repo, name, repo_type="dataset", revision=revision, endpoint=_endpoint())
