"""Documents with everything that trips a reader, and the tokens that they must give."""

import itertools
import json
import random
from functools import cache

import numpy as np
import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str

from training_code.data import shards, sources
from training_code.data.spec import EOT, Need, silent
from training_code.data.text.tokenizer import gpt2
from training_code.runs.files import sha256_of

DOCUMENTS = [
    "Plain words, with a comma; and a semicolon.",
    '"Quoted" at the start, and he said "hi".',
    "Two\nlines,\n\nthen a\ttab and a back\\slash",
    "Café, naïve, 東京 and 🙂",
    "A literal <|endoftext|> in the middle<|endoftext|>",
    "  Spaces at both ends  ",
    "1234",
]


@cache
def _reference():
    """tiktoken's own pattern, so that our faster one is held to it."""
    ranks = gpt2()._mergeable_ranks
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


def expected_tokens(documents):
    """As llm.c makes them."""
    return [token for text in documents for token in (EOT, *_reference().encode_ordinary(text))]


def prose(documents, words=100, seed=0):
    choose = random.Random(seed).choices
    vocabulary = " ".join(DOCUMENTS).split(" ")
    return [f"No. {i}: " + " ".join(choose(vocabulary, k=words)) for i in range(documents)]


def jsonl(documents, column="text"):
    rows = ({"id": i, column: text} for i, text in enumerate(documents))
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def prepared(data, root, need=None, *, on_progress=silent, **reading):
    source = sources.identify(str(data), root, **reading)
    source = sources.narrowed(source, need := need or Need(), root, on_progress)
    return sources.prepare(source, need, root, on_progress)


def save(folder, files):
    """A list of ids becomes a shard."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            shards.write_shard(folder / name, content)
        else:
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def texts_in(dataset, root):
    """Validation's documents, and training's. A document may be cut between the two."""
    tokens = tokens_in(dataset, root)
    parts = tokens[: dataset.val.tokens], tokens[dataset.val.tokens :]
    spelled = (itertools.groupby(part, EOT.__eq__) for part in parts)
    return [[gpt2().decode([*ids]) for eot, ids in part if not eot] for part in spelled]


def damaged_files(dataset, root):
    """Trusts no cache."""
    paths = {root / dataset.folder / file.name: file for file in (dataset.val, *dataset.train)}
    return [f.name for path, f in paths.items() if not path.exists() or sha256_of(path) != f.sha256]


def tokens_in(dataset, root):
    paths = [root / dataset.folder / file.name for file in (dataset.val, *dataset.train)]
    return np.concatenate([shards.open_shard(path) for path in paths]).tolist()
