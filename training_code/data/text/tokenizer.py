"""GPT-2's tokenizer for tiktoken, built from the hub's files so that one host serves everything."""

import functools
from pathlib import Path

import tiktoken
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import ENDOFTEXT

from training_code.data.spec import EOT, HubFile

REPO = "openai-community/gpt2"
REVISION = "607a30d783dfa663caf39e06633721c8d4cfcd7e"

# GPT-2's pattern. Grouping the alternatives that need no lookahead lets tiktoken hand them to its
# automaton in one call, which nearly doubles its speed. The bound keeps an enormous run of white
# space from overflowing the backtracking stack.
_PATTERN = (
    r"(?>'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)"
    r"|\s++$|\s{1,500000}(?!\S)|\s"
)

# The digests that tiktoken publishes for OpenAI's own copies of these files.
_MERGES_SHA256 = "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5"
_VOCAB_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"
MERGES = HubFile(REPO, REVISION, "merges.txt", 456_318, _MERGES_SHA256)
VOCAB = HubFile(REPO, REVISION, "vocab.json", 1_042_301, _VOCAB_SHA256)


@functools.cache
def gpt2(vocab: int | None = None) -> tiktoken.Encoding:
    """With `vocab`, only its first tokens. The last id ends a document, as in the whole.

    Needs the network only until its files are in the hub's cache.
    """
    eot = vocab - 1 if vocab else EOT
    return tiktoken.Encoding(
        "gpt2",
        pat_str=_PATTERN,
        mergeable_ranks={token: rank for token, rank in _ranks().items() if rank < eot},
        special_tokens={ENDOFTEXT: eot},
        explicit_n_vocab=eot + 1,
    )


@functools.cache
def _ranks() -> dict[bytes, int]:
    merges, vocab = str(fetch(MERGES)), str(fetch(VOCAB))
    # tiktoken keeps copies in the temporary folder, and checks them only if given the hashes.
    return data_gym_to_mergeable_bpe_ranks(merges, vocab, MERGES.digest, VOCAB.digest)


def fetch(file: HubFile) -> Path:
    from huggingface_hub import constants

    # Where the hub's client keeps it, so that either finds the other's copy.
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{REPO.replace('/', '--')}", "snapshots")
    path = snapshots / REVISION / file.path
    if not file.matches(path):
        from training_code.data.hub import client  # slow to import

        client.fetch(file, path, repo_type="model")
    return path
