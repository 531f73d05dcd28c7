import hashlib
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from training_code.data import shards
from training_code.errors import SpeedrunError


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("shards") / "shard.bin"


def header(magic, version, count):
    return struct.pack("<3i", magic, version, count) + bytes(1012)


@given(st.lists(st.integers(0, 65535), max_size=50))
def test_a_shard_is_written_as_llm_c_writes_it_and_read_back(path, tokens):
    file = shards.write_shard(path, tokens)
    content = header(20240520, 1, len(tokens)) + struct.pack(f"<{len(tokens)}H", *tokens)
    assert path.read_bytes() == content
    assert (file.tokens, file.sha256) == (len(tokens), hashlib.sha256(content).hexdigest())
    assert shards.open_shard(path).tolist() == tokens


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated"),
        (header(20240520, 1, 3) + bytes(4), "truncated: its 3 tokens take 1,030 bytes"),
        (header(20240520, 1, 3) + bytes(8), "too long"),
        (header(20240801, 7, 1) + bytes(4), "Llama 3"),
        (header(20240520, 2, 1) + bytes(2), "not a GPT-2 token shard"),
        (header(20240520, 1, -1), "not a GPT-2 token shard"),
        (np.arange(2000, dtype=np.uint16).tobytes(), "not a GPT-2 token shard"),
    ],
    ids=range(7),
)
def test_a_bad_shard_is_refused_by_name(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(SpeedrunError, match=f"shard.bin.*{cause}"):
        shards.open_shard(path)


def test_a_missing_shard_is_refused_by_name(tmp_path):
    with pytest.raises(SpeedrunError, match=r"gone\.bin is missing"):
        shards.shard_tokens(tmp_path / "gone.bin")


def test_ids_that_do_not_fit_are_never_wrapped(tmp_path):
    with pytest.raises(ValueError, match="16 bits"):
        shards.write_shard(tmp_path / "shard.bin", [1, 70_000])


@given(
    st.binary(max_size=1100) | st.builds(header, st.just(20240520), st.just(1), st.integers(-2, 4)),
    st.binary(max_size=8),
)
def test_any_bytes_give_the_stated_tokens_or_a_clear_error(path, start, rest):
    content = start + rest
    path.write_bytes(content)
    try:
        tokens = shards.open_shard(path)
    except SpeedrunError as error:
        assert "shard.bin" in str(error)
    else:
        assert content == header(20240520, 1, len(tokens)) + tokens.tobytes()
