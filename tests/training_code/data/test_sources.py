import dataclasses
import os
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest

from tests.support.corpora import (
    damaged_files,
    expected_tokens,
    jsonl,
    prepared,
    prose,
    save,
    tokens_in,
)
from training_code.data import hashes, shards, sources
from training_code.data.folders import shard_name
from training_code.data.spec import EOT, Need
from training_code.data.text import builtin
from training_code.errors import SpeedrunError


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


def version(data, root, **options):
    return sources.identify(str(data), root, **options).version


def test_naming_data_loads_no_heavy_library(tmp_path):
    script = (
        "import sys, pathlib; from training_code.data import sources\n"
        "for data in ('builtin', 'fineweb', sources.__file__):\n"
        "    sources.identify(data, pathlib.Path(sys.argv[1]))\n"
        "assert not {'numpy', 'pyarrow', 'huggingface_hub', 'tiktoken'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_a_folder_is_read_in_order_of_name_and_says_what_it_left_out(tmp_path, root):
    files = {"b/z.txt": "two\n", "a.jsonl": jsonl(["one"]), "c.csv": "text\nthree\n"}
    others = {"README.md": "no", "logo.png": "no", ".DS_Store": "no", ".git/a.txt": "no"}
    data = prepared(save(tmp_path / "my [text]", files | others), root)
    assert tokens_in(data, root) == expected_tokens(["one", "two", "three"])
    assert data.notes == ("Left out, as not part of the data: 'README.md', 'logo.png'.",)


def test_a_glob_takes_what_it_matches(tmp_path, root):
    folder = save(tmp_path / "my [text]", {"a.py": "one", "b/c.py": "two", "d.txt": "no"})
    assert tokens_in(prepared(folder / "**/*.py", root), root) == expected_tokens(["one", "two"])


def test_the_version_follows_the_content_and_not_the_path(tmp_path, root, monkeypatch):
    monkeypatch.setattr(hashes, "_SETTLED_NS", 0)
    save(tmp_path, {"a.jsonl": jsonl(["one"]), "b/c.json": jsonl(["one"]), "d.txt": jsonl(["one"])})
    path = tmp_path / "a.jsonl"
    before, stat = version(path, root), path.stat()
    assert before == version(tmp_path / "b", root)
    assert before != version(tmp_path / "d.txt", root)
    assert before != version(path, root, shard_tokens=100)
    save(tmp_path, {"new": jsonl(["two"])}).joinpath("new").replace(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert before != version(path, root)


def test_a_file_is_hashed_once_and_a_damaged_cache_is_ignored(tmp_path, root, monkeypatch):
    monkeypatch.setattr(hashes, "_SETTLED_NS", -(10**9))
    paths, calls = [save(tmp_path, {"a b.txt": "one"}) / "a b.txt"], []

    def length(path):
        calls.append(path)
        return path.stat().st_size

    assert hashes.remembered(length, paths, root) == hashes.remembered(length, paths, root) == [3]
    assert len(calls) == 1
    (root / hashes.CACHE / "length.json").write_text("[1")
    assert hashes.remembered(length, paths, root) == [3]


@pytest.mark.parametrize(
    ("data", "shard_tokens", "message"),
    [
        ("finweb", None, "Did you mean 'fineweb'"),
        ("", None, "names no file"),
        ("nothing/*.txt", None, "names no file"),
        ("pictures", None, "holds no text, JSON"),
        ("mixed", None, "both token files such as c.bin and text"),
        ("builtin", 0, "shard_tokens is 0"),
        ("fineweb", 1000, "already cut into shards"),
        ("hf://gpt2", None, "not the address of a data set"),
    ],
)
def test_what_is_not_data_is_refused(tmp_path, root, monkeypatch, data, shard_tokens, message):
    monkeypatch.chdir(
        save(tmp_path, {"pictures/a.png": "", "mixed/a.txt": "", "mixed/b/c.bin": []})
    )
    with pytest.raises(SpeedrunError, match=message):
        sources.identify(data, root, shard_tokens=shard_tokens)


def test_builtin_text_is_the_same_mix_throughout_and_travels(tmp_path, root):
    data = prepared("builtin", root)
    assert 2_000_000 < data.val.tokens + data.pass_tokens < 4_500_000
    tokens = np.array(tokens_in(data, root))
    val, train = (
        np.bincount(t, minlength=EOT + 1) / len(t) for t in np.split(tokens, [data.val.tokens])
    )
    common = np.argsort(train)[-100:]
    assert np.abs(val - train)[common].sum() < 0.1

    source = builtin.as_file(sources.identify("builtin", tmp_path / "here"), tmp_path / "here")
    upload = shutil.copy(source.files[0], tmp_path)
    moved = dataclasses.replace(source, files=(upload,))
    assert sources.prepare(moved, Need(), tmp_path / "volume", lambda *_: None) == data


@pytest.mark.parametrize(
    ("need", "shard_tokens", "message"),
    [
        (Need(val_tokens=1001), None, r"validation \(20 tokens.*at least 10,010 tokens"),
        (Need(val_tokens=1001), 100, "Pass --shard-tokens 1001"),
        (Need(update_tokens=500), None, r"one update \(180 tokens, and it needs 500"),
        (Need(read_tokens=500), None, "180 tokens in a shard"),
        (Need(train_tokens=181, single_pass=True), None, r"single pass \(180 tokens.*needs 181"),
        (Need(vocab=256), None, "token id 50,256.*at least 50,257"),
    ],
)
def test_too_little_is_refused_with_what_would_work(tmp_path, root, need, shard_tokens, message):
    path = save(tmp_path, {"a.txt": "a" + " a" * 198}) / "a.txt"
    with pytest.raises(SpeedrunError, match=message):
        prepared(path, root, need, shard_tokens=shard_tokens)


def test_a_prepared_corpus_is_planned_from_its_receipts(tmp_path, root):
    path = save(tmp_path, {"a.jsonl": jsonl(prose(10))}) / "a.jsonl"
    source = sources.identify(str(path), root)
    assert sources.pass_tokens(source, Need(), root) is None
    assert prepared(path, root).pass_tokens == sources.pass_tokens(source, Need(), root)
    with pytest.raises(SpeedrunError, match="too little for validation"):
        sources.pass_tokens(source, Need(val_tokens=10_000), root)


def test_the_official_shards_are_planned_from_their_published_sizes(root):
    source = sources.identify("fineweb", root)
    assert sources.pass_tokens(source, Need(), root) == 10_255_324_043
    assert sources.pass_tokens(source, Need(train_shards=12), root) == 1_200_000_000
    with pytest.raises(SpeedrunError, match="Set train_shards to 10"):
        sources.pass_tokens(
            source, Need(train_shards=1, train_tokens=10**9, single_pass=True), root
        )
    assert not root.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="counts the bytes that the process reads")
def test_large_shards_are_told_apart_by_content_which_is_read_once(tmp_path, root, monkeypatch):
    monkeypatch.setattr("training_code.data.hashes._SETTLED_NS", 0)
    for index in range(2):
        with (tmp_path / shard_name(index)).open("wb") as file:
            file.write(shards.header(2**25 + 1))
            file.truncate(shards.shard_bytes(2**25 + 1))
    first, large = sources.identify(str(tmp_path), root), tmp_path / shard_name(1)
    sources.pass_tokens(first, Need(), root)  # the imports

    before = psutil.Process().io_counters().read_chars
    assert sources.pass_tokens(sources.identify(str(tmp_path), root), Need(), root) == 2**25 + 1
    assert psutil.Process().io_counters().read_chars - before < 20 * shards.HEADER_BYTES

    written = large.stat()
    os.utime(large, ns=(0, 0))
    assert version(tmp_path, root) == first.version
    with large.open("r+b") as file:
        file.seek(2**20)
        file.write(b"\1")
    os.utime(large, ns=(written.st_atime_ns, written.st_mtime_ns))
    other = sources.identify(str(tmp_path), root)
    assert (other.version != first.version, other.former_version) == (True, first.former_version)


OWN = {"own_val_0.bin": [1] * 10, **{f"own_train_{i}.bin": [i] * 20 for i in (1, 2, 3)}}


def test_a_users_shards_are_used_in_place(tmp_path, root):
    folder = save(tmp_path / "own", OWN | {"notes.txt": "beside the shards"})
    data = prepared(folder, root, Need(train_shards=2))
    assert tokens_in(data, root) == [1] * 30 + [2] * 20
    assert (root / data.folder / "fineweb_train_000002.bin").resolve() == folder / "own_train_2.bin"

    moved = folder.rename(tmp_path / "moved")
    again = prepared(moved, root, Need(train_shards=2))
    assert (again.version, damaged_files(again, root)) == (data.version, [])
    assert version(save(moved, {"own_train_3.bin": [4] * 20}), root) != data.version


def test_a_shard_that_changes_after_it_was_named_is_refused(tmp_path, root):
    source = sources.identify(str(save(tmp_path / "own", OWN)), root)
    save(tmp_path / "own", {"own_train_2.bin": [9] * 20})
    with pytest.raises(SpeedrunError, match=r"own_train_2\.bin changed"):
        sources.prepare(source, Need(), root, lambda *_: None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("own_train_2.bin", None, r"own_train_2\.bin is missing from"),
        ("own_val_0.bin", None, "no validation shard"),
        ("own_train_2.bin", shards.header(20) + bytes(38), r"own_train_2\.bin is truncated"),
        ("own_train_2.bin", bytes(2000), r"own_train_2\.bin is not a GPT-2 token shard"),
        (
            "own_train_2.bin",
            shards.header(1) + b"\xff\xff",
            r"own_train_2\.bin holds the token id 65,535",
        ),
    ],
    ids=range(5),
)
def test_a_bad_shard_of_the_users_is_refused_by_name(tmp_path, root, name, content, message):
    folder = save(tmp_path / "own", OWN)
    (folder / name).unlink()
    if content:
        (folder / name).write_bytes(content)
    with pytest.raises(SpeedrunError, match=message):
        prepared(folder, root)
