import hashlib
import json
import multiprocessing
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.corpora import damaged_files, expected_tokens, jsonl, prepared, prose, tokens_in
from training_code.data import shards, sources
from training_code.data.spec import EOT, Need
from training_code.data.tables import text
from training_code.data.text import corpus, documents, token_stream
from training_code.data.text.token_stream import StreamPosition, TokenStream
from training_code.data.text.tokenizer import gpt2
from training_code.errors import SpeedrunError

PROSE = prose(60)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "prose.jsonl").write_text(jsonl(PROSE), encoding="utf-8")
    return tmp_path / "prose.jsonl"


@pytest.fixture
def encoded_chars(monkeypatch):
    """The size of each batch that is tokenized, with batches made small."""
    sizes, encode = [], token_stream._encode

    def counting(encoding, batch):
        sizes.append(sum(len(piece.text) for piece in batch))
        return encode(encoding, batch)

    monkeypatch.setattr(token_stream, "_BATCH_CHARS", 700)
    monkeypatch.setattr(token_stream, "_encode", counting)
    return sizes


def table(dataset):
    return {f.name: {"tokens": f.tokens, "sha256": f.sha256} for f in (dataset.val, *dataset.train)}


def test_the_tokenizer_is_gpt2s():
    assert gpt2().encode("Hello world<|endoftext|>", allowed_special="all") == [15496, 995, EOT]


@pytest.mark.parametrize(
    ("name", "workers"),
    [("fineweb-1000.jsonl", 1), ("fineweb-1000.jsonl", 3), ("fineweb-10.parquet", 2)],
)
def test_real_text_gives_the_shards_that_upstream_writes(
    real_data, root, monkeypatch, name, workers
):
    monkeypatch.setattr(corpus, "usable_cores", lambda: workers)
    expected = json.loads((real_data / "fineweb/expected.json").read_text())[name]
    path = real_data / "fineweb" / name
    data = prepared(path, root, shard_tokens=expected["shard_size"])
    assert table(data) == expected["shards"]


def test_a_spawned_process_writes_the_same_shards(path, root, tmp_path):
    source = sources.identify(str(path), root, shard_tokens=2000)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        data = pool.apply(sources.prepare, (source, Need(), root, print))
    assert data == prepared(path, tmp_path / "other", shard_tokens=2000)


TRICKY = st.lists(
    st.sampled_from([*"aZ9 \n\t\xa0\x1c\u3000'.<|é🙂", "  ", "\n\n", "'ll", "'s", "<|endoftext|>"]),
    max_size=30,
).map("".join)


def stream_of(path):
    stream = TokenStream([lambda: documents.read(path)], StreamPosition(), workers=2)
    return [token for block in stream.take(10**9) for token in block.tolist()]


@settings(max_examples=200)
@given(st.lists(TRICKY, max_size=4), st.integers(1, 9), st.integers(1, 60))
def test_cutting_and_batching_change_no_token(tmp_path_factory, texts, piece_chars, batch_chars):
    folder = tmp_path_factory.getbasetemp()
    (folder / "a.jsonl").write_text(jsonl(texts), encoding="utf-8")
    (folder / "a.txt").write_text("".join(texts), encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "_PIECE_CHARS", piece_chars)
        patch.setattr(text, "CHUNK_BYTES", piece_chars + 3)
        patch.setattr(token_stream, "_BATCH_CHARS", batch_chars)
        assert stream_of(folder / "a.jsonl") == expected_tokens(filter(str.strip, texts))
        whole = "".join(texts).strip("\n")
        if whole[:1].strip() and "<|endoftext|>" not in map(str.strip, whole.split("\n")):
            assert stream_of(folder / "a.txt") == expected_tokens([whole])


@pytest.mark.parametrize("name", ["line.txt", "line.jsonl", "line.csv"])
def test_one_enormous_line_is_one_document(tmp_path, root, name):
    line = " ".join(prose(1, words=110_000)[0].replace('"', "").split())
    content = {"txt": line, "jsonl": jsonl([line]), "csv": f'id,text\n1,"{line}"'}[name[5:]]
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert max(len(piece.text) for piece in documents.read(tmp_path / name)) < len(line) / 2
    assert tokens_in(prepared(tmp_path / name, root), root) == expected_tokens([line])


def test_text_that_tiktoken_alone_cannot_take_is_tokenized(tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl(["a" + " " * 1_100_000 + "b"]) + r'{"text": "\ud83d"}')
    assert gpt2().decode(stream_of(tmp_path / "a.jsonl")).split("<|endoftext|>") == [
        "",
        "a" + " " * 1_100_000 + "b",
        "\ufffd",
    ]


@pytest.mark.parametrize(
    "content",
    [
        b"One\n\nTwo",
        b"One\n\nTwo\n",
        b"\r\nOne\r\n\r\nTwo\r\n\r\n",
        "One\n\nTwo\n".encode("utf-16"),
    ],
)
def test_a_text_file_is_one_document_however_its_lines_end(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    assert stream_of(tmp_path / "a.txt") == expected_tokens(["One\n\nTwo"])


def test_empty_documents_are_counted(tmp_path, root):
    (tmp_path / "a.jsonl").write_text(jsonl(["", "one", None, " \n", "two", ""]))
    data = prepared(tmp_path / "a.jsonl", root)
    assert tokens_in(data, root) == expected_tokens(["one", "two"])
    assert (
        data.notes == prepared(tmp_path / "a.jsonl", root).notes == ("Skipped 4 empty documents.",)
    )


def test_validation_takes_a_tenth_of_a_small_corpus(path, root):
    data, total = prepared(path, root), len(expected_tokens(PROSE))
    assert [file.tokens for file in (data.val, *data.train)] == [total // 10, total - total // 10]
    assert data.pass_tokens == data.train[0].tokens


def test_validation_stops_growing_with_a_large_corpus(path, root, monkeypatch):
    assert corpus.SHARD_TOKENS // 9 > 10_485_760  # what the full protocol scores
    monkeypatch.setattr(corpus, "SHARD_TOKENS", 1000)
    data = prepared(path, root)
    assert [file.tokens for file in (data.val, *data.train)][:3] == [111, 1000, 1000]
    assert tokens_in(data, root) == expected_tokens(PROSE)


def test_a_corpus_that_ends_with_a_shard_leaves_no_empty_one(tmp_path, root):
    (tmp_path / "a.txt").write_text("a" + " a" * 198)
    assert [file.tokens for file in prepared(tmp_path / "a.txt", root, shard_tokens=100).train] == [
        100
    ]


def test_a_second_call_tokenizes_nothing(path, root, encoded_chars):
    first = prepared(path, root, shard_tokens=1000)
    encoded_chars.clear()
    assert prepared(path, root, shard_tokens=1000) == first
    assert encoded_chars == []


def test_more_shards_continue_the_stream(path, root, encoded_chars):
    few = prepared(path, root, Need(train_shards=2), shard_tokens=1000)
    assert (len(few.train), few.pass_tokens) == (2, 2000)
    assert len(list((root / few.folder).glob("*.bin"))) == 3
    assert tokens_in(prepared(path, root, shard_tokens=1000), root) == expected_tokens(PROSE)
    assert prepared(path, root, Need(train_shards=2), shard_tokens=1000) == few


def test_a_large_corpus_is_tokenized_only_as_far_as_a_run_reads(path, root, monkeypatch):
    monkeypatch.setattr(corpus, "SMALL_CORPUS_BYTES", 10)
    data = prepared(path, root, Need(train_tokens=1900, read_tokens=101), shard_tokens=1000)
    assert len(data.train) == 3  # two shards hold the tokens, but a loader drops their ends
    assert "goes on beyond" in data.notes[0]


KILLED = """
import os, signal, sys
from pathlib import Path
from tests.support.corpora import prepared

def kill(what, tokens, total):
    if tokens > 6500:
        os.kill(os.getpid(), signal.SIGKILL)

prepared(sys.argv[1], Path(sys.argv[2]), shard_tokens=1000, on_progress=kill)
"""


def test_a_killed_tokenization_continues_from_its_last_whole_shard(
    tmp_path, root, encoded_chars, pytestconfig
):
    texts = tmp_path / "texts"
    texts.mkdir()
    for part in range(3):
        (texts / f"{part}.jsonl").write_text(
            jsonl(["", *PROSE[20 * part :][:20]]), encoding="utf-8"
        )
    script = "from training_code.data.text import token_stream as t; t._BATCH_CHARS = 900" + KILLED
    killed = subprocess.run([sys.executable, "-c", script, texts, root], cwd=pytestconfig.rootpath)
    assert killed.returncode == -signal.SIGKILL
    whole = {shard: shard.stat().st_mtime_ns for shard in root.rglob("*.bin")}
    assert len(whole) == 6
    assert list(root.rglob("*.partial"))

    data = prepared(texts, root, shard_tokens=1000)
    assert tokens_in(data, root) == expected_tokens(PROSE)
    assert data.notes == ("Skipped 3 empty documents.",)
    assert {shard: shard.stat().st_mtime_ns for shard in whole} == whole
    share_left = 1 - 6000 / len(expected_tokens(PROSE))
    assert sum(encoded_chars) < (share_left + 0.05) * sum(map(len, PROSE))
    assert not list(root.rglob("*.partial"))


@pytest.mark.parametrize("shard_tokens", [None, 3000])
@pytest.mark.parametrize("victim", ["fineweb_val_000000.bin", "fineweb_train_000001.bin"])
@pytest.mark.parametrize("fault", ["missing", "truncated", "flipped"])
def test_a_damaged_shard_is_made_again(path, root, shard_tokens, victim, fault):
    data = prepared(path, root, shard_tokens=shard_tokens)
    assert damaged_files(data, root) == []
    shard = root / data.folder / victim
    content = shard.read_bytes()
    shard.unlink()
    if fault != "missing":
        shard.write_bytes(content[:-2] + (b"\1\1" if fault == "flipped" else b""))
    assert damaged_files(data, root) == [victim]
    assert prepared(path, root, shard_tokens=shard_tokens) == data
    assert hashlib.sha256(shard.read_bytes()).hexdigest() == table(data)[victim]["sha256"]


@pytest.mark.parametrize("locks", [True, False])
def test_two_callers_at_once_get_the_same_whole_shards(
    path, root, monkeypatch, locks, encoded_chars
):
    def unsupported(*_, **__):
        raise NotImplementedError

    if not locks:
        monkeypatch.setattr("filelock.FileLock.acquire", unsupported)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: prepared(path, root, shard_tokens=500), range(2))
    assert first == second
    assert tokens_in(first, root) == expected_tokens(PROSE)
    assert not locks or sum(encoded_chars) == sum(map(len, PROSE))


def test_text_that_changes_meanwhile_is_not_kept_under_the_old_version(path, root):
    def edit(*_):
        path.write_text(jsonl(["other"]))

    with pytest.raises(SpeedrunError, match=r"prose\.jsonl changed while it was being read"):
        prepared(path, root, on_progress=edit)
    path.write_text(jsonl(PROSE), encoding="utf-8")
    assert sources.pass_tokens(sources.identify(str(path), root), Need(), root) is None


def test_a_full_disk_is_named_and_keeps_the_whole_shards(path, root, monkeypatch):
    write = shards.write_blocks

    def fill_up(shard, blocks):
        if shard.name.endswith("3.bin"):
            raise OSError(28, "No space left on device")
        return write(shard, blocks)

    with monkeypatch.context() as patch, pytest.raises(SpeedrunError, match=r"No space.*prune"):
        patch.setattr(shards, "write_blocks", fill_up)
        prepared(path, root, shard_tokens=1000)
    assert len(list(root.rglob("*.bin"))) == 3
    assert tokens_in(prepared(path, root, shard_tokens=1000), root) == expected_tokens(PROSE)
