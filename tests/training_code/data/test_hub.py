import io
import json
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import try_to_load_from_cache

from tests.support.corpora import expected_tokens, jsonl, prepared, prose, tokens_in
from tests.support.hub import LoopbackHub, shard_bytes
from training_code import retries
from training_code.data import sources
from training_code.data.hashes import CACHE
from training_code.data.hub import client, pins
from training_code.data.hub import shards as hub_shards
from training_code.data.hub.official import OFFICIAL
from training_code.data.spec import Need
from training_code.data.text import token_stream, tokenizer
from training_code.errors import SpeedrunError, UnavailableError
from training_code.runs import codec
from training_code.runs.files import short_hash

SHARDS = np.random.default_rng(0).integers(0, 50257, (4, 20_000)).tolist()
VAL, FIRST, SECOND, THIRD = OFFICIAL["fineweb"].names[:4]
TWO = Need(train_shards=2)
SMALL = Need(val_tokens=500, train_shards=12, train_tokens=400, read_tokens=65)
PREFIXES = SHARDS[0][:625] + SHARDS[1][:625]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    clock = SimpleNamespace(sleep=seconds.append)
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
    monkeypatch.setattr("huggingface_hub.file_download.time", clock)
    return seconds


@pytest.fixture
def hub(monkeypatch, waits):
    with LoopbackHub() as hub:
        log_in(monkeypatch, None)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.add_official(SHARDS)
        yield hub


def log_in(monkeypatch, token):
    """In place of whatever token the machine has."""
    monkeypatch.setattr("huggingface_hub.utils._headers.get_token", lambda: token)


def whole(count):
    return [token for shard in SHARDS[:count] for token in shard]


def test_only_what_is_needed_and_missing_is_fetched_at_the_pinned_revision(hub, root):
    one = prepared("fineweb", root, Need(train_shards=1))
    two = prepared("fineweb", root, TWO)
    assert tokens_in(two, root) == whole(3)
    assert (one.version, one.train) == (two.version, two.train[:1])
    assert hub.downloads == {VAL: 1, FIRST: 1, SECOND: 1}
    assert sorted(path.name for path in root.glob("*.bin")) == [FIRST, SECOND, VAL]
    assert all(OFFICIAL["fineweb"].revision in path for _, path in hub.requests)

    hub.requests.clear()
    assert prepared("fineweb", root, TWO) == two
    assert hub.requests == []


def test_several_shards_download_at_once(hub, root):
    together = threading.Barrier(3, timeout=60)
    hub.before_download = lambda _: together.wait()
    progress = []
    prepared("fineweb", root, TWO, on_progress=lambda *report: progress.append(report))
    assert not together.broken
    assert progress[-1][1:] == (3 * 41_024, 3 * 41_024)


def test_an_interruption_stops_the_downloads_and_leaves_no_part(hub, root, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    class ObservedEvent(threading.Event):
        def __init__(self):
            super().__init__()
            hub.before_download = lambda _: self.wait(60)

    monkeypatch.setattr(hub_shards, "threading", SimpleNamespace(Event=ObservedEvent))
    with pytest.raises(KeyboardInterrupt):
        prepared("fineweb", root, TWO, on_progress=interrupt)
    assert [path.name for path in root.iterdir()] == [".cache"]


def test_what_a_killed_download_left_is_removed(hub, root):
    (root / ".killed.partial/.cache").mkdir(parents=True)
    prepared("fineweb", root, TWO)
    assert not list(root.glob("*.partial"))


@pytest.mark.parametrize("fault", ["flip", "short"])
def test_a_bad_body_never_materializes_and_only_it_is_fetched_again(hub, root, fault):
    hub.faults[FIRST] = [fault] * 99
    with pytest.raises(SpeedrunError, match=f"Could not fetch .*{FIRST}.* in 6 tries"):
        prepared("fineweb", root, TWO)
    assert sorted(path.name for path in root.iterdir()) == [".cache", SECOND, VAL]

    hub.faults.clear()
    hub.downloads.clear()
    assert tokens_in(prepared("fineweb", root, TWO), root) == whole(3)
    assert hub.downloads == {FIRST: 1}


@pytest.mark.parametrize("obeys_range", [True, False])
@pytest.mark.parametrize("fault", [503, "cut", "flip", "short"])
def test_one_fault_is_retried(hub, root, fault, obeys_range):
    hub.faults[FIRST], hub.obeys_range = [fault], obeys_range
    assert tokens_in(prepared("fineweb", root, TWO), root) == whole(3)
    assert hub.downloads == {VAL: 1, FIRST: 2, SECOND: 1}


def test_a_cut_connection_continues_where_it_stopped(hub, root, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 1)
    hub.faults[FIRST] = ["cut"] * 8
    assert tokens_in(prepared("fineweb", root, TWO), root) == whole(3)
    assert hub.sent_bytes[FIRST] == len(shard_bytes(SHARDS[1]))


def test_waits_grow_and_obey_the_server(hub, root, waits):
    hub.call_faults["HEAD resolve"], hub.faults[VAL] = [502], [429, 503, "retry-after", 503]
    prepared("fineweb", root, TWO)
    assert waits == [0.5, 173, 0.5, 8, 1]


@pytest.fixture
def calls(hub, tmp_path, monkeypatch):
    """Every way in which the hub is used. Each returns what it got."""
    merges = tokenizer.fetch(tokenizer.MERGES).read_bytes()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    hub.add(tokenizer.REPO, {"merges.txt": merges}, tokenizer.REVISION)
    hub.add("me/set", {"a/large.bin": b"0123456789", "a/b/small.txt": b"small", "other.txt": b""})
    hub.page_size = 2

    def taken(path):
        content = path.read_bytes()
        path.unlink()
        return content

    def download(name):
        return taken(client.download("me/set", "main", name, tmp_path / "copy"))

    return {
        "large": lambda: download("a/large.bin"),
        "small": lambda: download("a/b/small.txt"),
        "range": lambda: client.read_range(client.describe("me/set", "main", "a/large.bin"), 2, 5),
        "folder": lambda: client.describe_folder("me/set", "main", "a"),
        "tokenizer": lambda: taken(tokenizer.fetch(tokenizer.MERGES)),
    }


# The call, the request of it that fails, and how many such requests work before that.
REQUESTS = [
    ("large", "HEAD resolve", 0),
    ("large", "HEAD resolve", 1),
    ("large", "GET cdn", 0),
    ("small", "HEAD resolve", 0),
    ("small", "HEAD resolve", 1),
    ("small", "HEAD resolve", 2),
    ("small", "HEAD cache", 0),
    ("small", "GET cache", 0),
    ("range", "GET resolve", 0),
    ("range", "GET cdn", 0),
    ("folder", "GET revision", 0),
    ("folder", "GET tree", 0),
    ("folder", "GET tree", 1),
    ("tokenizer", "HEAD resolve", 0),
    ("tokenizer", "GET cache", 0),
]
WAITS_S = {429: 173, "retry-after": 7} | dict.fromkeys([408, 500, 502, 503, 504, "drop"], 0.5)
CLIENTS_WAITS_S = {"retry-after": 8, 408: 1, "drop": 1}
"""The hub's client waits these out itself when it asks for a whole file's content."""


@pytest.mark.parametrize(("call", "request_", "before"), REQUESTS)
def test_no_passing_fault_changes_the_outcome(hub, calls, waits, call, request_, before):
    expected = calls[call]()
    faults = WAITS_S | ({403: 0.5} if request_ == "GET cdn" else {})
    faults |= {"page": 0.5} if call == "folder" else {}
    faults |= CLIENTS_WAITS_S if call not in ("range", "folder") and "GET" in request_ else {}
    for fault, wait_s in faults.items():
        waits.clear()
        hub.call_faults[request_] = [None] * before + [fault]
        assert (fault, calls[call](), waits) == (fault, expected, [wait_s])


@pytest.mark.parametrize(("call", "request_"), [row[:2] for row in REQUESTS if not row[2]])
def test_a_limit_that_lasts_gets_six_tries_in_all(hub, calls, waits, call, request_):
    hub.call_faults[request_] = [429] * 7
    with pytest.raises(UnavailableError, match=r"in 6 tries: status 429.*HF_TOKEN"):
        calls[call]()
    assert (waits, hub.call_faults[request_]) == ([173] * 5, [429])


@pytest.mark.parametrize("fault", [403, 408, 503, "drop", "cut"])
@pytest.mark.parametrize("call", ["large", "range"])
def test_any_fault_that_lasts_is_an_outage(hub, calls, call, fault):
    hub.faults["a/large.bin"] = [fault] * 99
    with pytest.raises(UnavailableError, match=r"Could not fetch .*large\.bin"):
        calls[call]()


@pytest.mark.parametrize("call", ["large", "small", "range", "folder", "tokenizer"])
def test_a_renamed_repository_is_followed(hub, calls, call):
    expected = calls[call]()
    for old in ("me/set", tokenizer.REPO):
        hub.renamed[old], hub.commits[f"{old}-2"] = f"{old}-2", hub.commits.pop(old)
    assert calls[call]() == expected


def test_a_listing_of_several_pages_agrees_with_each_file(calls):
    names = ["a/b/small.txt", "a/large.bin"]
    assert calls["folder"]() == [client.describe("me/set", "main", name) for name in names]


@pytest.mark.parametrize("status", [401, 402, 403, 404])
@pytest.mark.parametrize(("call", "request_"), [("tokenizer", "HEAD"), ("range", "GET")])
def test_a_refusal_is_not_retried(hub, calls, waits, call, request_, status):
    hub.call_faults[f"{request_} resolve"] = [status]
    with pytest.raises(SpeedrunError, match=f"status {status}.*HF_TOKEN"):
        calls[call]()
    assert waits == []


@pytest.mark.parametrize("token", [None, "hf_stranger"])
@pytest.mark.parametrize("path", ["", "/a.parquet"])
def test_gated_data_is_named_and_read_once_there_is_access(hub, root, monkeypatch, token, path):
    hub.add("me/gated", {"a.parquet": parquet(["one"])})
    hub.gated["me/gated"] = {"hf_member"}
    log_in(monkeypatch, token)
    with pytest.raises(SpeedrunError, match=r"is gated.*Ask for access"):
        sources.identify(f"hf://datasets/me/gated{path}", root)
    log_in(monkeypatch, "hf_member")
    data = prepared(f"hf://datasets/me/gated{path}", root)
    assert tokens_in(data, root) == expected_tokens(["one"])


def test_a_hub_that_is_down_is_named(root, monkeypatch, waits):
    with LoopbackHub() as closed:
        monkeypatch.setenv("HF_ENDPOINT", closed.url)
    with pytest.raises(SpeedrunError, match=f"from {closed.url} in 6 tries.*HF_ENDPOINT"):
        prepared("fineweb", root, TWO)


@pytest.mark.parametrize("call", ["large", "folder", "tokenizer"])
def test_offline_mode_is_named(calls, monkeypatch, call):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(SpeedrunError, match="unset HF_HUB_OFFLINE"):
        calls[call]()


def test_an_existing_volume_is_verified_and_not_taken_for_complete(hub, root):
    root.mkdir()
    (root / VAL).write_bytes(shard_bytes(SHARDS[0]))
    (root / FIRST).write_bytes(shard_bytes(SHARDS[2]))
    (root / SECOND).write_bytes(shard_bytes(SHARDS[2])[:-2])
    assert tokens_in(prepared("fineweb", root, Need(train_shards=3)), root) == whole(4)
    assert hub.downloads == {FIRST: 1, SECOND: 1, THIRD: 1}


@pytest.mark.parametrize("obeys_range", [True, False])
def test_small_runs_share_prefixes_and_a_longer_one_fetches_whole_shards(hub, root, obeys_range):
    hub.obeys_range = obeys_range
    data = prepared("fineweb", root, SMALL)
    assert (tokens_in(data, root), data.pass_tokens) == (PREFIXES, 20_000 + 11 * 10**8)
    assert not list(root.glob("*.bin"))
    assert not obeys_range or hub.sent_bytes == {VAL: 2 * 2274, FIRST: 2 * 2274}

    hub.requests.clear()
    assert prepared("fineweb", root, Need(val_tokens=400, train_tokens=600)).version == data.version
    assert hub.requests == []
    longer = prepared("fineweb", root, Need(val_tokens=400, train_tokens=3000))
    assert tokens_in(longer, root) == whole(2)


def test_a_mirrors_wrong_prefix_has_its_own_version_until_the_shard_is_verified(
    hub, root, tmp_path
):
    true = prepared("fineweb", tmp_path / "other", SMALL)
    hub.faults[FIRST] = ["flip", "flip"]
    assert prepared("fineweb", root, SMALL).version != true.version
    prepared("fineweb", root, TWO)
    assert prepared("fineweb", root, SMALL) == true


def test_the_prefixes_are_the_same_when_cut_from_whole_shards(hub, root, tmp_path):
    fetched = prepared("fineweb", tmp_path / "other", SMALL)
    prepared("fineweb", root, TWO)
    hub.downloads.clear()
    assert prepared("fineweb", root, SMALL) == fetched
    assert not hub.downloads


@pytest.mark.parametrize("faults", [["flip"], [None, "flip"], ["cut"], [503]])
def test_a_fault_in_a_prefix_is_retried(hub, root, faults):
    hub.faults[FIRST] = list(faults)
    assert tokens_in(prepared("fineweb", root, SMALL), root) == PREFIXES


@pytest.mark.parametrize("name", OFFICIAL)
def test_without_the_hub_data_can_be_planned_with_and_not_prepared(hub, root, name):
    hub.commits.clear()
    source = sources.narrowed(sources.identify(name, root), SMALL, root)
    assert (source.version, source.on_hub) == ("unknown", False)
    assert sources.pass_tokens(source, SMALL, root) == 12 * 10**8
    with pytest.raises(SpeedrunError, match="does not have"):
        sources.prepare(source, SMALL, root, print)


def test_a_damaged_prefix_is_fetched_again(hub, root):
    data = prepared("fineweb", root, SMALL)
    (root / data.folder / FIRST).write_bytes(shard_bytes([7] * 625))
    assert prepared("fineweb", root, SMALL) == data


def test_a_foreign_file_on_the_hub_is_refused(hub, root):
    official = OFFICIAL["fineweb"]
    hub.commits[official.repo][official.revision][FIRST] = bytes(41_024)
    for need in (SMALL, TWO):
        with pytest.raises(SpeedrunError, match=f"{FIRST} is not a GPT-2 token shard"):
            prepared("fineweb", root, need)


def test_fineweb_edu_is_kept_apart_and_stays_at_its_first_commit(hub, root):
    hub.add_official(SHARDS[::-1], "fineweb-edu")
    first = prepared("fineweb-edu", root, Need(train_shards=1))
    hub.add_official(SHARDS, "fineweb-edu")
    data = prepared("fineweb-edu", root, TWO)
    assert tokens_in(data, root) == SHARDS[3] + SHARDS[2] + SHARDS[1]
    assert first.version == data.version != sources.identify("fineweb", root).version
    assert not list(root.glob("*.bin"))


def test_two_commits_of_fineweb_edu_are_two_versions(hub, root, tmp_path):
    hub.add_official(SHARDS[::-1], "fineweb-edu")
    first = sources.identify("fineweb-edu", root)
    hub.add_official(SHARDS, "fineweb-edu")
    second = sources.identify("fineweb-edu", tmp_path / "other")
    assert len({first.version, second.version, first.former_version}) == 3


@pytest.mark.parametrize("name", ["fineweb-edu", "hf://datasets/kjj0/finewebedu10B-gpt2"])
def test_a_pin_outlasts_the_cache_and_a_newer_commit_is_reported(hub, root, name):
    hub.add_official(SHARDS[::-1], "fineweb-edu")
    first = sources.identify(name, root)
    assert pins.news(first, root) == []
    hub.add_official(SHARDS, "fineweb-edu")
    shutil.rmtree(root / CACHE, ignore_errors=True)
    assert sources.identify(name, root) == first

    (news,) = pins.news(first, root)
    Path(news.partition("delete ")[2].rstrip(".")).unlink()
    assert sources.identify(name, root).pin.commit in news.partition(", and")[0]


def test_the_pins_of_the_first_release_are_kept(hub, root):
    official, address = OFFICIAL["fineweb-edu"], "hf://datasets/kjj0/finewebedu10B-gpt2"
    hub.add_official(SHARDS[::-1], "fineweb-edu")
    first = sources.identify(address, root)
    (root / pins.FOLDER).rename(root / CACHE)
    catalog = {"files": {file.path: codec.encode(file) for file in first.hub_files}}
    path = root / CACHE / f"hub-{short_hash([official.repo, 'main'])}.json"
    path.write_text(json.dumps({"format": 1} | catalog))

    hub.add_official(SHARDS, "fineweb-edu")
    assert sources.identify(address, root) == first
    assert sources.identify("fineweb-edu", root).pin == first.pin


def parquet(texts):
    out = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), out, row_group_size=20, compression="none")
    return out.getvalue()


RAW = prose(1500)
RAW_FILES = {"sample/10BT/000.parquet": parquet(RAW), "sample/10BT/001.parquet": parquet(["end"])}


@pytest.mark.parametrize("address", ["/sample/10BT", "@main/sample/*/*.parquet", "/**/0*", ""])
def test_raw_text_on_the_hub_is_verified_tokenized_and_not_kept(hub, root, address):
    files = {"sample/10BT/000.parquet": parquet(RAW[:9]), "sample/10BT/001.jsonl": b'"end"'}
    if address.endswith("parquet"):
        files["sample/10BT/001.parquet"] = parquet(["end"])
    hub.add("fw/raw", files | {"README.md": b"About"})
    hub.faults = {name: ["flip"] for name in files}
    data = prepared(f"hf://datasets/fw/raw{address}", root)
    assert tokens_in(data, root) == expected_tokens([*RAW[:9], "end"])
    assert not list(root.rglob("*.parquet"))


@pytest.mark.parametrize("obeys_range", [True, False])
def test_a_small_run_reads_only_the_start_of_raw_parquet(hub, root, monkeypatch, obeys_range):
    monkeypatch.setattr(token_stream, "_BATCH_CHARS", 1000)
    hub.add("fw/raw", RAW_FILES)
    hub.obeys_range = obeys_range
    data = prepared("hf://datasets/fw/raw/sample/10BT", root, TWO, shard_tokens=1000)
    assert tokens_in(data, root) == expected_tokens(RAW[:40])[:3000]
    name = "sample/10BT/000.parquet"
    assert list(hub.downloads) == [name]
    assert not obeys_range or hub.sent_bytes[name] < len(RAW_FILES[name]) / 3


@pytest.mark.parametrize("fault", ["flip", "short", "cut", "drop", 403, 503])
@pytest.mark.parametrize("before", [0, 1])
def test_a_fault_within_a_parquet_file_changes_no_token(hub, root, fault, before):
    hub.add("fw/raw", RAW_FILES)
    hub.faults["sample/10BT/000.parquet"] = [None] * before + [fault]
    data = prepared("hf://datasets/fw/raw/sample/10BT", root, TWO, shard_tokens=1000)
    assert tokens_in(data, root) == expected_tokens(RAW[:40])[:3000]


def test_a_hub_that_fails_within_a_parquet_file_is_not_called_a_broken_file(hub, root):
    hub.add("fw/raw", RAW_FILES)
    hub.faults["sample/10BT/000.parquet"] = [None] + [503] * 99
    with pytest.raises(SpeedrunError, match=r"^Could not fetch .*status 503"):
        prepared("hf://datasets/fw/raw/sample/10BT", root, TWO, shard_tokens=1000)


def test_an_address_stays_pinned_and_another_revision_is_other_data(hub, root):
    hub.add("me/text", {"a.jsonl": jsonl(["one"]).encode()})
    first = sources.identify("hf://datasets/me/text/a.jsonl", root)
    commit = hub.add("me/text", {"a.jsonl": jsonl(["two"]).encode()})
    hub.requests.clear()
    assert sources.identify("hf://datasets/me/text/a.jsonl", root) == first
    assert hub.requests == []
    assert tokens_in(prepared(first.name, root), root) == expected_tokens(["one"])
    assert (
        sources.identify(f"hf://datasets/me/text@{commit}/a.jsonl", root).version != first.version
    )


def test_a_split_and_its_marked_text_are_read_from_the_hub_as_from_a_disk(hub, root):
    stories = {"x-train.txt": b"one\n<|endoftext|>\ntwo", "x-valid.txt": b"three\n<|endoftext|>\n"}
    hub.add("me/text", stories | {"x-test.txt": b"four", "config.json": b"{}"})
    source = sources.identify("hf://datasets/me/text", root)
    assert sources.val_tokens(source, Need(val_tokens=99), root) == 2
    assert tokens_in(prepared(source.name, root), root) == expected_tokens(["three", "one", "two"])

    one = sources.identify("hf://datasets/me/text/x-train.txt", root)
    assert one.version != short_hash([1, ["text"], [one.hub_files[0].digest], None])  # 0.1.0's


@pytest.mark.parametrize("proxy", ["socks5://127.0.0.1:9", "socks4://127.0.0.1:9"])
def test_a_socks_proxy_that_cannot_be_used_is_one_message(hub, root, monkeypatch, proxy):
    monkeypatch.setenv("all_proxy", proxy)
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT", None)
    with pytest.raises(SpeedrunError, match=r"all_proxy.*pip install socksio"):
        sources.identify("hf://datasets/me/text", root)
    assert client.current_commit("me/text", "main") is None


def test_shards_at_any_address_are_used(hub, root):
    hub.add(
        "me/shards", {f"x/{n}.bin": shard_bytes(SHARDS[i]) for i, n in enumerate(["val", "train"])}
    )
    assert tokens_in(prepared("hf://datasets/me/shards/x", root), root) == whole(2)


def test_shards_of_one_name_in_two_folders_are_kept_apart(hub, root):
    val, train = map(shard_bytes, SHARDS[:2])
    hub.add("me/shards", {"val/0.bin": val, "train/0.bin": train})
    hub.add("me/renamed", {"val.bin": val, "train.bin": train})
    address = "hf://datasets/me/shards"
    data = prepared(address, root)
    assert tokens_in(data, root) == whole(2)
    # Runs that trained on their validation shard have the version that these bytes had then.
    assert data.version != prepared("hf://datasets/me/renamed", root).version

    hub.downloads.clear()
    assert prepared(address, root) == data
    assert tokens_in(prepared(address, root, SMALL), root) == PREFIXES
    assert hub.downloads == {}


@pytest.mark.parametrize("token", [None, "hf_member"])
@pytest.mark.parametrize(
    "address", ["me/no", "me/no/a.txt", "me/text/b.txt", "me/text/b", "me/text/*.csv", "me/text@v9"]
)
def test_an_address_that_names_nothing_is_refused(hub, root, monkeypatch, address, token):
    hub.add("me/text", {"a.jsonl": b""})
    log_in(monkeypatch, token)
    with pytest.raises(SpeedrunError, match=r"does not have|matches no file"):
        sources.identify(f"hf://datasets/{address}", root)


def test_the_tokenizer_is_verified_and_then_works_offline(hub, tmp_path, monkeypatch):
    content = tokenizer.fetch(tokenizer.MERGES).read_bytes()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    hub.add(tokenizer.REPO, {"merges.txt": content}, tokenizer.REVISION)
    hub.faults["merges.txt"] = ["flip", 503, "short"]
    path = tokenizer.fetch(tokenizer.MERGES)
    assert (path.is_relative_to(tmp_path), path.read_bytes()) == (True, content)

    Path(path).write_bytes(b"damaged")
    assert tokenizer.fetch(tokenizer.MERGES).read_bytes() == content
    hub.requests.clear()
    assert tokenizer.fetch(tokenizer.MERGES) == path
    assert hub.requests == []
    assert try_to_load_from_cache(tokenizer.REPO, "merges.txt", revision=tokenizer.REVISION) == str(
        path
    )
