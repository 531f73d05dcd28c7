"""Tokenizing a small and a large corpus, beside a plain multiprocessing pool as llm.c has.

python -m benchmarks.tokenizing [--megabytes 50 500] [--text FILE.jsonl]
"""

import argparse
import hashlib
import itertools
import json
import multiprocessing
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import TypeVar

import numpy as np
import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str

from modal_resources.hardware.detect import processor
from training_code.data import shards, sources
from training_code.data.folders import shard_name
from training_code.data.spec import EOT, Need
from training_code.data.text import builtin
from training_code.data.text.corpus import SHARD_TOKENS
from training_code.data.text.tokenizer import gpt2
from training_code.runs.machine import peak_resident_mib, usable_cores

ROUNDS = 2
SMALL_TURNS = 5
TIME_GROWTH_SLACK = 1.1
MAX_MEMORY_GROWTH = 1.2

T = TypeVar("T")


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mib: float
    tokens: int
    sha256: str


def write_corpus(path: Path, megabytes: float, text: Path | None) -> None:
    """The documents of `text`, or else the builtin ones, repeated up to the size.

    Each is numbered, since a repeat of a validation document would be left out.
    """
    root = path.parent / "builtin"
    text = text or Path(builtin.as_file(sources.identify("builtin", root), root).files[0])
    with path.open("wb") as file:
        for number, line in enumerate(itertools.cycle(text.read_bytes().splitlines())):
            if file.tell() >= megabytes * 1e6:
                return
            file.write(
                json.dumps({"text": f"{number} {json.loads(line)['text']}"}).encode() + b"\n"
            )


def with_speedrun(corpus: Path, out: Path) -> list[Path]:
    source = sources.identify(str(corpus), out)
    data = sources.prepare(source, Need(), out, lambda *_: None)
    return [out / data.folder / file.name for file in (data.val, *data.train)]


def plain_pool(corpus: Path, out: Path) -> list[Path]:
    """A document to a task, 16 tasks to a message, and a shard filled in memory."""
    _stock_encoding()  # before the fork, so that the workers share it
    paths: list[Path] = []
    shard, filled = np.empty(SHARD_TOKENS, np.uint16), 0

    def flush() -> None:
        paths.append(out / shard_name(len(paths)))
        with paths[-1].open("wb") as file:
            file.write(shards.header(filled))
            file.write(shard[:filled].data)

    out.mkdir()
    with (
        corpus.open("rb") as lines,
        multiprocessing.get_context("fork").Pool(usable_cores()) as pool,
    ):
        for tokens in pool.imap(_tokenize, map(json.loads, lines), chunksize=16):
            while len(tokens):
                room = min(len(tokens), SHARD_TOKENS - filled)
                shard[filled : filled + room] = tokens[:room]
                tokens, filled = tokens[room:], filled + room
                if filled == SHARD_TOKENS:
                    flush()
                    filled = 0
    flush()
    return paths


@cache
def _stock_encoding() -> tiktoken.Encoding:
    """What `tiktoken.get_encoding("gpt2")` returns, without its download from another host."""
    ranks, specials = gpt2()._mergeable_ranks, gpt2()._special_tokens
    return tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=specials
    )


def _tokenize(document: dict[str, str]) -> shards.Tokens:
    return np.array([EOT, *_stock_encoding().encode_ordinary(document["text"])], np.uint16)


def measure(tokenize: Callable[[Path, Path], list[Path]], corpus: Path) -> Measurement:
    out = corpus.with_name("shards")
    gpt2()
    started = time.perf_counter()
    paths = tokenize(corpus, out)
    seconds = time.perf_counter() - started
    peak_mib = peak_resident_mib()
    digest = hashlib.sha256()
    for path in paths:
        digest.update(shards.open_shard(path).data)
    tokens = sum(map(shards.shard_tokens, paths))
    shutil.rmtree(out)
    return Measurement(seconds, peak_mib, tokens, digest.hexdigest())


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    """A peak of memory is never forgotten, so each measurement needs a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def in_rounds(small: Path, large: Path) -> list[tuple[Measurement, Measurement]]:
    """Ours and the pool's, for each corpus.

    A shared machine slows down in bursts. A long run always meets some, and most short ones meet
    none. So the small corpus has several turns a round, and the mean counts, not the median.
    """
    turns = defaultdict(list)
    for corpus in ([small] * SMALL_TURNS + [large]) * ROUNDS:
        for way in (with_speedrun, plain_pool):
            turns[corpus, way].append(in_new_process(measure, way, corpus))
    return [(_mean(turns[c, with_speedrun]), _mean(turns[c, plain_pool])) for c in (small, large)]


def _mean(turns: list[Measurement]) -> Measurement:
    ((tokens, sha256),) = {(turn.tokens, turn.sha256) for turn in turns}  # all must agree
    seconds, peak_mib = fmean(t.seconds for t in turns), fmean(t.peak_mib for t in turns)
    return Measurement(seconds, peak_mib, tokens, sha256)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs=2, default=(50, 500))
    parser.add_argument("--text", type=Path, help="JSONL to repeat, in place of the builtin text")
    arguments = parser.parse_args()

    print(f"Tokenizing on {processor()}\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        corpora = [Path(folder, f"{name}.jsonl") for name in ("small", "large")]
        for corpus, megabytes in zip(corpora, arguments.megabytes, strict=True):
            in_new_process(write_corpus, corpus, megabytes, arguments.text)
        measured = in_rounds(*corpora)

    print("| MB | Tokens | speedrun, s | Plain pool, s | Speed-up | speedrun's peak, MiB |")
    print("|---|---|---|---|---|---|")
    checks = {}
    for megabytes, (ours, plain) in zip(arguments.megabytes, measured, strict=True):
        print(
            f"| {megabytes:g} | {ours.tokens:,} | {ours.seconds:.1f} | {plain.seconds:.1f} "
            f"| {plain.seconds / ours.seconds:.2f} | {ours.peak_mib:.0f} |"
        )
        checks[f"{megabytes:g} MB: the same tokens as the pool"] = ours.sha256 == plain.sha256
        checks[f"{megabytes:g} MB: at least as fast as the pool"] = ours.seconds <= plain.seconds

    (small, _), (large, _) = measured
    most_time = TIME_GROWTH_SLACK * arguments.megabytes[1] / arguments.megabytes[0]
    for what, growth, most in (
        ("Time", large.seconds / small.seconds, most_time),
        ("Peak memory", large.peak_mib / small.peak_mib, MAX_MEMORY_GROWTH),
    ):
        checks[f"{what} grows {growth:.2f} times, at most {most:.3g}"] = growth <= most
    print()
    for check, passed in checks.items():
        print("ok    " if passed else "FAILED", check)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
