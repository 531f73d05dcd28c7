import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.corpora import damaged_files, jsonl, prepared, tokens_in
from training_code.data import shards, small_vocab
from training_code.data.spec import EOT, Need
from training_code.data.text.tokenizer import gpt2
from training_code.errors import SpeedrunError

SMALL = Need(vocab=2048)
TEXTS = ["Fellow citizens, the Constitution endures.", "naïve 世界 <|endoftext|>\n\n  x"] * 20


def spelled(texts):
    return [id for text in texts for id in (2047, *gpt2(2048).encode_ordinary(text))]


@given(st.text() | st.text("the ingrsa'\n1"))
def test_respelled_tokens_are_those_of_the_text_itself(text):
    whole = np.array([EOT, *gpt2().encode_ordinary(text)], shards.TOKEN)
    assert small_vocab.speller(2048)(whole).tolist() == spelled([text])


def test_a_corpus_is_respelled_under_a_version_of_its_own_and_mended(tmp_path):
    (corpus := tmp_path / "a.jsonl").write_text(jsonl(TEXTS))
    small, whole = prepared(corpus, tmp_path, SMALL), prepared(corpus, tmp_path)

    assert tokens_in(small, tmp_path) == spelled(TEXTS)
    assert (small.vocab, whole.vocab) == (2048, None) and small.version != whole.version
    shards.write_shard(tmp_path / small.folder / small.val.name, [1, 2, 3])
    assert damaged_files(prepared(corpus, tmp_path, SMALL), tmp_path) == []


@pytest.mark.parametrize("fits", [True, False])
def test_shards_are_respelled_only_if_their_ids_do_not_fit(tmp_path, fits):
    ids = spelled(TEXTS) if fits else [i for t in TEXTS for i in (EOT, *gpt2().encode_ordinary(t))]
    for name in ("val_000000", "train_000001"):
        shards.write_shard(tmp_path / "own" / f"fineweb_{name}.bin", ids)
    data = prepared(tmp_path / "own", tmp_path / "root", SMALL)
    assert tokens_in(data, tmp_path / "root") == 2 * spelled(TEXTS)
    assert (data.vocab is None) == fits


def test_validation_bytes_leave_out_the_first_token_and_the_ends_of_text(tmp_path):
    (corpus := tmp_path / "a.jsonl").write_text(jsonl(["the é"] * 100))
    per_document = len(spelled(["the é"]))
    need = Need(vocab=2048, val_tokens=3 * per_document)
    assert prepared(corpus, tmp_path, need).val_bytes == 3 * len("the é".encode())


def test_another_end_of_text_is_refused(tmp_path):
    with pytest.raises(SpeedrunError, match="start with the id 2047, not 5"):
        prepared("speeches", tmp_path, Need(vocab=2048, eot=5))
