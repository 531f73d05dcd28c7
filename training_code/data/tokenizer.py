"""GPT-2's tokenizer for tiktoken, built from the hub's files so that one host serves everything."""

import functools
import json
from pathlib import Path

import tiktoken
from tiktoken_ext.openai_public import ENDOFTEXT

from training_code.data.spec import EOT
from training_code.files import sha256_of

REPO = "openai-community/gpt2"

# GPT-2's pattern. Grouping the alternatives that need no lookahead lets tiktoken hand them to its
# automaton in one call, which nearly doubles its speed. The bound keeps an enormous run of white
# space from overflowing the backtracking stack.
_PATTERN = (
    r"(?>'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)"
    r"|\s++$|\s{1,500000}(?!\S)|\s"
)

# The digests that tiktoken publishes for OpenAI's own copies of these files.
_SHA256 = {
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
}


@functools.cache
def gpt2() -> tiktoken.Encoding:
    """Needs the network only until its files are in the hub's cache."""
    vocab = json.loads(_fetch("vocab.json").read_bytes())
    merges = _fetch("merges.txt").read_text(encoding="utf-8").split("\n")[1:-1]
    # Both files spell bytes as printable characters. Those that are not printable move above 255.
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    to_latin1 = {256 + index: byte for index, byte in enumerate(hidden)}
    spellings = [token for token in vocab if len(token) == 1]
    spellings += [merge.replace(" ", "") for merge in merges]
    return tiktoken.Encoding(
        "gpt2",
        pat_str=_PATTERN,
        mergeable_ranks={s.translate(to_latin1).encode("latin-1"): vocab[s] for s in spellings},
        special_tokens={ENDOFTEXT: EOT},
        explicit_n_vocab=EOT + 1,
    )


def _fetch(name: str) -> Path:
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(REPO, name)
    if isinstance(cached, str) and sha256_of(Path(cached)) == _SHA256[name]:
        return Path(cached)
    from training_code.data import hub  # slow to import

    def download() -> Path:
        try:
            found = huggingface_hub.hf_hub_download(
                REPO, name, endpoint=hub.endpoint(), force_download=isinstance(cached, str)
            )
        except OSError as error:
            if type(error) is OSError and error.errno is None:  # the client's own check of the size
                raise hub.BadReplyError("it is cut short") from None
            raise
        if sha256_of(path := Path(found)) != _SHA256[name]:
            path.resolve().unlink()
            raise hub.BadReplyError("it does not have the published SHA-256")
        return path

    return hub.retrying(download, f"the tokenizer's {name} ({REPO})")
