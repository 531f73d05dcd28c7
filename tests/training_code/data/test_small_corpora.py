import re
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.corpora import prepared, prose, save
from training_code.data import sources
from training_code.data.spec import Need
from training_code.errors import SpeedrunError
from training_code.recipes import EXPERIMENTS
from training_code.recipes.base import SCALES


@pytest.mark.parametrize("between", [" ", "\n\n"])
def test_a_book_is_measured_truly_at_every_scale(tmp_path, between):
    text = between.join(" ".join(each.split()) for each in prose(900))[:500_000]
    path, root = save(tmp_path, {"book.txt": text}) / "book.txt", tmp_path / "root"
    for scale in SCALES:
        asked = EXPERIMENTS["tyler_step_3"].resolve(scale).need()
        source = sources.narrowed(sources.identify(str(path), root), asked, root)
        held = sources.val_tokens(source, asked, root)
        need = replace(asked, val_tokens=held, read_tokens=0, update_tokens=0)
        planned = sources.pass_tokens(source, need, root), sources.train_shards(source, need, root)

        data = sources.prepare(source, need, root, lambda *_: None)
        assert planned == (data.train[0].tokens, 1) == (data.pass_tokens, len(data.train))
        assert (
            held
            == min(asked.val_tokens, data.val.tokens)
            == sources.val_tokens(source, asked, root)
        )
        assert data.pass_tokens / data.val.tokens == pytest.approx(9, rel=0.05)


def number(pattern, message, otherwise):
    found = re.search(pattern.replace("N", r"(\d[\d,]*)"), message)
    return int(found[1].replace(",", "")) if found else otherwise


SIZES = st.integers(1, 900)
NEEDS = st.builds(
    Need,
    val_tokens=SIZES,
    train_shards=st.none() | st.integers(1, 3),
    train_tokens=SIZES,
    read_tokens=SIZES,
    update_tokens=SIZES,
    single_pass=st.booleans(),
)


@settings(max_examples=40)
@given(NEEDS, st.integers(2, 3000), st.none() | SIZES, st.none() | st.integers(100, 900))
@example(Need(update_tokens=250, train_shards=1), 900, None, 100)
def test_the_remedy_for_too_little_text_is_accepted(
    tmp_path_factory, need, tokens, val, shard_tokens
):
    def attempt(need, tokens, val, shard_tokens):
        folder = tmp_path_factory.mktemp("remedy")
        named = {"val.txt": "b" + " b" * (val - 2)} if val else {}
        save(folder, {"text/train.txt": "a" + " a" * (tokens - 2)})
        prepared(save(folder / "text", named), folder, need, shard_tokens=shard_tokens)

    try:
        attempt(need, tokens, val, shard_tokens)
    except SpeedrunError as refusal:
        message = str(refusal)
        attempt(
            replace(need, train_shards=number("train_shards to N", message, need.train_shards)),
            number("N (?:tokens of text|for training)", message, tokens),
            number("N tokens for validation", message, val),
            number(r"--shard-tokens N(?=,)", message, shard_tokens),
        )
