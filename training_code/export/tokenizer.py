"""GPT-2's tokenizer, or its first tokens, in the format of the `tokenizers` library."""

import json
from typing import Any

from training_code.data.text import tokenizer

_EOT = "<|endoftext|>"
_BYTES = 256
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}


def definition(eot: int) -> dict[str, Any]:
    """A text gets the end-of-text token in front, as every document did in training."""
    vocab = json.loads(tokenizer.fetch(tokenizer.VOCAB).read_bytes())
    _header, *merges = tokenizer.fetch(tokenizer.MERGES).read_text("utf-8").splitlines()
    opening = {"SpecialToken": {"id": _EOT, "type_id": 0}}
    first, second = ({"Sequence": {"id": text, "type_id": 0}} for text in "AB")
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": eot, "content": _EOT, "special": True, **exact}],
        "pre_tokenizer": _BYTE_LEVEL,
        "decoder": _BYTE_LEVEL,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [opening, first],
            "pair": [opening, first, opening, second],
            "special_tokens": {_EOT: {"id": _EOT, "ids": [eot], "tokens": [_EOT]}},
        },
        "model": {
            "type": "BPE",
            "vocab": {token: id for token, id in vocab.items() if id < eot} | {_EOT: eot},
            "merges": merges[: eot - _BYTES],  # each made one token, in the order of the ids
        },
    }


def config(context: int) -> dict[str, Any]:
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
        **dict.fromkeys(("bos_token", "eos_token", "pad_token"), _EOT),
    }
