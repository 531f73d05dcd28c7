"""Folders as people have them: splits, copies, and what lies beside the data."""

import gzip
import io
import json
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pytest

from tests.support.corpora import expected_tokens, jsonl, prepared, prose, save, texts_in, tokens_in
from training_code.data import shards, sources
from training_code.data.spec import Need
from training_code.data.text import corpus, held_out
from training_code.errors import SpeedrunError

TEXTS = prose(30, words=12)
TRAIN, VAL, TEST = TEXTS[:20], TEXTS[20:25], TEXTS[25:]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9000\n"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my [text]"


def arrow(texts):
    out, table = io.BytesIO(), pa.table({"text": texts})
    with pa.ipc.new_stream(out, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    return out.getvalue()


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def bare(texts, dtype="<u2"):
    return np.array(expected_tokens(texts), dtype).tobytes()


@pytest.mark.parametrize(
    ("names", "write"),
    [
        ("train.jsonl validation.jsonl test.jsonl", jsonl),
        ("wiki.train.jsonl wiki.valid.jsonl wiki.test.jsonl", jsonl),
        ("StoriesTrain.json StoriesDev.json StoriesTest.json", jsonl),
        ("train-00000-of-00001.jsonl eval-00000-of-00001.jsonl test2017.jsonl", jsonl),
        ("train.jsonl val.jsonl eval.jsonl", jsonl),
        ("corpus.jsonl valid.jsonl test.jsonl", jsonl),
        ("train/a_test.txt val/a.txt test/night_train.txt", "\n<|endoftext|>\n".join),
        ("x/train/data-0.arrow x/validation/data-0.arrow x/test/data-0.arrow", arrow),
        ("train.bin val.bin test.bin", bare),
        ("train.bin val.bin test.bin", lambda texts: bare(texts, "<u4")),
        ("a_train_1.npy a_val_0.npy test.npy", lambda texts: npy(expected_tokens(texts))),
    ],
)
@pytest.mark.parametrize("pattern", ["", "**/*"])
def test_a_split_by_names_is_kept(folder, root, names, write, pattern):
    names = names.split()
    save(folder, dict(zip(names, map(write, (TRAIN, VAL, TEST)), strict=True)))
    data = prepared(folder / pattern, root)
    assert texts_in(data, root) == [VAL, TRAIN]
    assert data.contents.val_files == (names[1].removeprefix("x/"),)
    assert (data.contents.documents, data.contents.val_documents) == (25, 5)
    assert f"Left out, as test data: '{names[2].removeprefix('x/')}'." in data.notes


def test_without_a_validation_file_it_is_cut_from_training_and_never_from_the_test(folder, root):
    save(folder, {"train.jsonl": jsonl(TRAIN), "test.jsonl": jsonl(TEST)})
    data = prepared(folder, root)
    assert tokens_in(data, root) == expected_tokens(TRAIN)
    assert data.version == prepared(folder / "train.jsonl", root).version


def test_words_in_a_few_titles_split_nothing(folder, root):
    names = [
        "a.txt",
        "b night train.txt",
        "c test of time.txt",
        "dev.txt",
        "e.txt",
        "f.txt",
        "g.md",
    ]
    data = prepared(save(folder, dict(zip(names, TEXTS, strict=False))), root)
    assert (tokens_in(data, root), data.notes) == (expected_tokens(TEXTS[:7]), ())


def test_shards_are_split_by_their_folders(folder, root):
    save(folder, {"train/0.bin": [1], "train/more/1.bin": [2], "val/0.bin": [3], "test/0.bin": [4]})
    assert tokens_in(prepared(folder, root), root) == [3, 1, 2]


def test_a_named_validation_set_fills_one_shard_and_training_resumes_after_it(folder, root):
    save(folder, {"train.jsonl": jsonl(TRAIN), "val.jsonl": jsonl(VAL)})
    prepared(folder, root, Need(train_shards=0), shard_tokens=100)
    data = prepared(folder, root, shard_tokens=100)
    assert tokens_in(data, root) == expected_tokens(VAL)[:100] + expected_tokens(TRAIN)


def test_validation_names_each_file_that_it_came_from(folder, root):
    data = prepared(save(folder, {f"{n:02}.txt": f"Page {n + 10}" for n in range(25)}), root)
    assert str(data.contents) == (
        "Read 25 documents from files that have no fields. "
        "Validation comes from '00.txt', '01.txt', '02.txt' (3 documents)."
    )
    assert prepared(folder, root) == data


BESIDE = {
    "meta.json": '{"rows": 30}',
    "about.json": '{"source": "mine", "authors": [{"name": "me"}]}',
    "tokenizer.json": '{"added_tokens": [{"content": "<s>"}]}',
    "merges.txt": "t h",
    "metadata.csv": "id,title\n1,a",
    "tokenizer.bin": np.arange(999, dtype="<u2").tobytes(),
    "offsets.bin": np.arange(999, dtype="<u4").tobytes(),
    "train_labels.npy": npy([0, 1, 1]),
    "train.bin": np.resize(np.arange(65, dtype="<u2"), 5000).tobytes(),
    "weights/last.bin": b"PK\3\4" + bytes(2000),
    "pytorch_model.bin": POINTER,
    "backup.zip": b"PK\3\4",
    "corpus.jsonl.gz": gzip.compress(jsonl(TEXTS).encode()),
}


@pytest.mark.parametrize("name", BESIDE)
def test_what_lies_beside_a_corpus_is_left_out_by_name(folder, root, name):
    data = prepared(save(folder, {"corpus.jsonl": jsonl(TEXTS), name: BESIDE[name]}), root)
    assert tokens_in(data, root) == expected_tokens(TEXTS)
    assert data.version == sources.identify(str(folder / "corpus.jsonl"), root).version
    assert [name in note for note in data.notes] == [True]


def test_a_packed_file_of_other_text_is_no_copy(folder, root):
    save(folder, {"a.jsonl": jsonl(TRAIN), "a.jsonl.gz": gzip.compress(jsonl(VAL).encode())})
    assert tokens_in(prepared(folder, root), root) == expected_tokens(TRAIN + VAL)


def test_many_records_without_text_are_not_taken_for_settings(folder, root):
    files = {f"{n:02}.json": json.dumps({"article": text}) for n, text in enumerate(TRAIN)}
    save(folder, files | {"notes.txt": "Notes"})
    with pytest.raises(SpeedrunError, match=r"00\.json.*'article'.*--text-column"):
        prepared(folder, root)
    data = prepared(folder, root, text_column="article")
    assert tokens_in(data, root) == expected_tokens([*TRAIN, "Notes"])


def test_tokens_stand_for_the_text_beside_them(folder, root):
    data = prepared(
        save(folder, {"input.txt": "a", "train.bin": bare(TRAIN), "val.bin": bare(VAL)}), root
    )
    assert texts_in(data, root) == [VAL, TRAIN]
    assert "'input.txt'" in data.notes[0]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.bin", np.full(9, 60_000, "<u2").tobytes(), "the id 60,000"),
        ("a.bin", np.resize(np.arange(65, dtype="<u2"), 5000).tobytes(), "ids end at 64"),
        ("a.bin", bare(VAL)[:-1], "odd number of bytes"),
        ("a.npy", npy([[5, -100]]), "the id -100"),
        ("a.npy", npy([0.5]), "float64"),
        ("a.npy", npy(np.array([{}])), "not a whole array"),
        ("a.npy", npy(expected_tokens(VAL))[:-8], "not a whole array"),
    ],
    ids=range(7),
)
def test_what_is_not_gpt2s_tokens_is_refused_and_not_to_be_deleted(
    folder, root, name, content, cause
):
    with pytest.raises(SpeedrunError, match=f"{name} does not hold GPT-2's.*{cause}") as refusal:
        prepared(save(folder, {name: content}), root)
    assert "delete" not in str(refusal.value)


def archive(mode):
    out = io.BytesIO()
    if mode == "zip":
        with zipfile.ZipFile(out, "w") as file:
            file.writestr("a.txt", "text")
    else:
        with tarfile.open(fileobj=out, mode=mode) as file:
            file.addfile(tarfile.TarInfo("a.txt"))
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "mode"), [("a.tar", "w"), ("a.tar.gz", "w:gz"), ("a.tgz", "w:gz"), ("a.zip", "zip")]
)
def test_an_archive_is_named_as_one_to_unpack(folder, root, name, mode):
    save(folder, {name: archive(mode), "README.md": "About"})
    for data in (folder, folder / name):
        with pytest.raises(SpeedrunError, match=f"(?i){name}.*unpack it"):
            sources.identify(str(data), root)


@pytest.mark.parametrize("name", ["b.txt", "b.jsonl.gz", "b.parquet", "b.bin", "b.npy"])
def test_a_pointer_is_refused_before_anything_is_read(folder, root, name):
    with pytest.raises(SpeedrunError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        sources.identify(str(save(folder, {"a.txt": "Text", name: POINTER})), root)


def test_a_copy_in_another_form_gives_no_validation_document_to_training(folder, root, monkeypatch):
    monkeypatch.setattr(corpus, "SHARD_TOKENS", 1000)
    monkeypatch.setattr(shards, "_BLOCK_TOKENS", 120)
    monkeypatch.setattr(held_out, "_OPENING_TOKENS", 20)
    save(folder, {"a.jsonl": jsonl(TRAIN), "b.arrow": arrow(TRAIN), "c.json": json.dumps(TRAIN)})
    first = prepared(folder, root, Need(train_shards=1))
    data = prepared(folder, root)
    held = data.contents.val_documents
    assert (held > 1, len(data.train) > 1, data.contents.documents) == (True, True, 60)
    assert tokens_in(data, root) == expected_tokens(TRAIN + 2 * TRAIN[held:])
    assert data.notes == (
        f"Left out of training, as validation has the same: {2 * held} documents.",
    )
    assert data.version == first.version != sources.identify(str(folder), root).version


def test_a_named_validation_document_is_not_trained_on(folder, root):
    save(folder, {"train.jsonl": jsonl([VAL[4], *TRAIN, VAL[0]]), "val.jsonl": jsonl(VAL)})
    assert texts_in(prepared(folder, root), root) == [VAL, TRAIN]


@pytest.mark.parametrize(("copies", "shard_tokens"), [(2, 300), (40, None)])
def test_repeats_that_cannot_be_left_out_are_counted(folder, root, copies, shard_tokens):
    save(folder, {"a.jsonl": jsonl(TRAIN * copies)})
    data = prepared(folder, root, shard_tokens=shard_tokens)
    assert tokens_in(data, root) == expected_tokens(TRAIN * copies)
    assert "that validation has too" in data.notes[0]


# What 0.1.0 called each, and whether it read it rightly.
@pytest.mark.parametrize(
    ("files", "former", "right"),
    [
        ({"a.txt": "One <|endoftext|> two"}, "5bd4cbd0a0b065ba", True),
        (
            {"a.jsonl": '{"text": "One", "messages": []}', "b.csv": "body\nTwo"},
            "77b8962aa245753c",
            True,
        ),
        ({"a.json": '{"data": [{"text": "One"}]}'}, "5aeb99e027d7b0b1", True),
        ({"train.txt": "One"}, "db2f227438b94769", True),
        ({"a.txt": "One\n<|endoftext|>\ntwo"}, "0f9a0c1622976f7f", False),
        (
            {"a.jsonl": '{"messages": [{"role": "user", "content": "One"}]}'},
            "c3c8ba4596930ed7",
            False,
        ),
        ({"train.txt": "One", "val.txt": "Two"}, "766c44eb5b9c6952", False),
        ({"a.txt": "One", "merges.txt": "t h"}, "30a5d2ebd12d3cf1", False),
        (
            {
                "a.txt": "One One One One One One One One One ",
                "b.txt": "Two",
                "c.txt": "One One One One One One One One One ",
            },
            "c1443de3dc7c4d95",
            False,
        ),
    ],
)
def test_only_a_corpus_that_was_misread_has_a_new_version(folder, root, files, former, right):
    assert (prepared(save(folder, files), root).version == former) == right
