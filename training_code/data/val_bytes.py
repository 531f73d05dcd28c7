"""How much text a run is validated on, so that losses compare across vocabularies."""

from dataclasses import dataclass
from pathlib import Path

from training_code.data import shards
from training_code.data.hashes import CACHE, recall
from training_code.data.spec import Dataset
from training_code.runs import codec


@dataclass(frozen=True)
class _Count:
    size_bytes: int


def count(data: Dataset, val_tokens: int, root: Path) -> int:
    """UTF-8 bytes in the targets, which are all but the first token. An end of text has none."""
    kept = root / CACHE / f"val-bytes-{data.val.sha256[:16]}-{val_tokens}.json"
    if not (found := recall(_Count, kept)):
        from training_code.data.text.tokenizer import gpt2  # slow to import

        encoding = gpt2(data.vocab)
        targets = shards.open_shard(root / data.folder / data.val.name)[1:val_tokens]
        text = encoding.decode_bytes(targets[targets != encoding.eot_token].tolist())
        codec.write(kept, found := _Count(len(text)))
    return found.size_bytes
