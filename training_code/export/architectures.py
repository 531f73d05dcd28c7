"""Our weights, rearranged for an architecture of transformers that computes the same logits."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from training_code.recipes.gpt import GPTRecipe
from training_code.recipes.ladder import LadderRecipe

Weights = dict[str, NDArray[Any]]
Model = tuple[dict[str, Any], Weights]
"""What `config.json` and `model.safetensors` hold."""

_TRACK_3_EPS = 2.0**-23


def convert(recipe: GPTRecipe, weights: Weights) -> Model:
    if not isinstance(recipe, LadderRecipe):
        return _track_3(recipe, weights)  # every cap in the library is a tanh
    if recipe.window is None:  # none of its masks ends with a document
        match recipe.positions, recipe.activation, recipe.logit_cap:
            case "learned", _, None:
                return _gpt2(recipe, weights)
            case "rope", _, None:
                return _arcee(recipe, weights)
            case "rope", "relu2", _:
                return _vault_gemma(recipe, weights)
    return _ladder(recipe, weights)


def _gpt2(recipe: LadderRecipe, weights: Weights) -> Model:
    """A LayerNorm is an RMS norm wherever the mean is zero.

    So the stream gets one more channel, and is reflected to put the direction of the mean there.
    Zeros fill that channel up to an idle head. Reflecting them too would give many equal terms,
    whose rounding errors add up in float32.
    """
    width, idle = recipe.width, recipe.width // recipe.heads
    wide = width + idle
    mirror = np.eye(width + 1)[-1] - (width + 1) ** -0.5
    basis = (np.eye(width + 1) - 2 * np.outer(mirror, mirror) / (mirror @ mirror))[:width]

    def in_stream(rows: NDArray[Any], spare: int = 0) -> NDArray[Any]:
        return np.pad(rows @ basis, ((0, spare), (0, idle - 1)))

    gain = np.full(wide, math.sqrt(width / wide))
    modules = {"ln_f": gain}
    for layer in range(recipe.layers):
        q, k, v, o, up, down = _matrices(recipe, weights, layer)
        modules |= {  # its linear layers are stored [in, out]
            f"h.{layer}.ln_1": gain,
            f"h.{layer}.attn.c_attn": np.vstack([in_stream(part, idle) for part in (q, k, v)]).T,
            f"h.{layer}.attn.c_proj": in_stream(o.T, idle),
            f"h.{layer}.ln_2": gain,
            f"h.{layer}.mlp.c_fc": in_stream(up, 4 * idle).T,
            f"h.{layer}.mlp.c_proj": in_stream(down.T, 4 * idle),
        }
    biases = {f"transformer.{name}.bias": np.zeros(w.shape[-1]) for name, w in modules.items()}
    modules |= {"wte": in_stream(weights["embed"]), "wpe": in_stream(weights["pos"])}
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": recipe.vocab,
        "n_layer": recipe.layers,
        "n_head": recipe.heads + 1,
        "n_embd": wide,
        "activation_function": recipe.activation,
        "layer_norm_epsilon": recipe.norm_eps * width / wide,
        **dict.fromkeys(("n_positions", "n_ctx"), recipe.seq_len),
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0.0),
    }
    return config, {f"transformer.{name}.weight": w for name, w in modules.items()} | biases


def _arcee(recipe: LadderRecipe, weights: Weights) -> Model:
    """Llama, with an MLP that has no gate."""
    config = {"model_type": "arcee", "architectures": ["ArceeForCausalLM"]}
    return config | _llama_config(recipe), _llama_weights(recipe, weights)


def _vault_gemma(recipe: LadderRecipe, weights: Weights) -> Model:
    """The one with a cap on its logits and no norm beyond ours. relu(x)² is relu(x), gating x."""
    scale, converted = math.sqrt(recipe.width), {}
    for name, weight in _llama_weights(recipe, weights).items():
        if "layernorm" in name:  # its gains are stored less one
            name, weight = name.replace("post_attention", "pre_feedforward"), weight - 1
        elif "up_proj" in name:
            converted[name.replace("up_proj", "gate_proj")] = weight
        converted[name] = weight
    # It scales the embedding up as it reads it, and not where that serves as the head.
    converted["model.embed_tokens.weight"] = weights["embed"] / scale
    converted["model.norm.weight"] = np.full(recipe.width, scale - 1)
    config = _llama_config(recipe) | {
        "model_type": "vaultgemma",
        "architectures": ["VaultGemmaForCausalLM"],
        "layer_types": ["full_attention"] * recipe.layers,
        "query_pre_attn_scalar": recipe.width // recipe.heads,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": recipe.logit_cap,
        **dict.fromkeys(("hidden_act", "hidden_activation"), "relu"),
    }
    return config, converted


def _ladder(recipe: LadderRecipe, weights: Weights) -> Model:
    converted = _llama_weights(recipe, weights)
    if recipe.positions == "learned":
        converted["model.embed_positions.weight"] = weights["pos"]
    config = _own_config(recipe) | {
        "positions": recipe.positions,
        "hidden_act": recipe.activation,
        "rms_norm_eps": recipe.norm_eps,
        "logit_cap": recipe.logit_cap,
        "window": recipe.window,
        "document_token_id": recipe.eot_token,
    }
    return config, converted


def _track_3(recipe: GPTRecipe, weights: Weights) -> Model:
    embed = weights["embed"]
    size = np.sqrt(np.square(embed).mean(1, keepdims=True) + _TRACK_3_EPS)
    converted = {
        "model.embed_tokens.weight": embed / size * weights["embed_norm.gain"],
        "model.norm.weight": weights["head_norm.gain"],
        "lm_head.weight": weights["head.weight"],
        "lm_head.bias": weights["head.bias"],
    }
    for layer in range(recipe.layers):
        ours, theirs = f"layers.{layer}", f"model.layers.{layer}"
        converted[f"{theirs}.input_layernorm.weight"] = weights[f"{ours}.attn_norm.gain"]
        converted[f"{theirs}.post_attention_layernorm.weight"] = weights[f"{ours}.mlp_norm.gain"]
        for linear in ("q", "k", "v", "o", "up", "down"):
            block = "mlp" if linear in ("up", "down") else "self_attn"
            for part in ("weight", "bias"):
                weight = weights[f"{ours}.{linear}.{part}"]
                turned = _turned_back(weight, recipe.heads) if linear in ("q", "k") else weight
                converted[f"{theirs}.{block}.{linear}_proj.{part}"] = turned
    config = _own_config(recipe) | {
        "positions": "half_rope",
        "rms_norm_eps": _TRACK_3_EPS,
        "logit_cap": 15.0,
        "algebraic_cap": True,
        "bias": True,
        "own_head": True,
        "qk_norm": True,
        "score_factor": 0.12,
    }
    return config, converted


def _sizes(recipe: GPTRecipe) -> dict[str, Any]:
    return {
        "vocab_size": recipe.vocab,
        "hidden_size": recipe.width,
        "num_hidden_layers": recipe.layers,
        "num_attention_heads": recipe.heads,
        "max_position_embeddings": recipe.seq_len,
    }


def _own_config(recipe: GPTRecipe) -> dict[str, Any]:
    return _sizes(recipe) | {
        "model_type": "speedrun",
        "architectures": ["SpeedrunForCausalLM"],
        "auto_map": {
            "AutoConfig": "modeling_speedrun.SpeedrunConfig",
            "AutoModelForCausalLM": "modeling_speedrun.SpeedrunForCausalLM",
        },
    }


def _llama_config(recipe: LadderRecipe) -> dict[str, Any]:
    return _sizes(recipe) | {
        "num_key_value_heads": recipe.heads,
        "head_dim": recipe.width // recipe.heads,
        "intermediate_size": 4 * recipe.width,
        "hidden_act": recipe.activation,
        "rms_norm_eps": recipe.norm_eps,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": True,
    }


def _llama_weights(recipe: LadderRecipe, weights: Weights) -> Weights:
    gain = np.ones(recipe.width)
    modules = {"embed_tokens": weights["embed"], "norm": gain}
    for layer in range(recipe.layers):
        q, k, v, o, up, down = _matrices(recipe, weights, layer)
        modules |= {
            f"layers.{layer}.input_layernorm": gain,
            f"layers.{layer}.self_attn.q_proj": _turned_back(q, recipe.heads),
            f"layers.{layer}.self_attn.k_proj": _turned_back(k, recipe.heads),
            f"layers.{layer}.self_attn.v_proj": v,
            f"layers.{layer}.self_attn.o_proj": o,
            f"layers.{layer}.post_attention_layernorm": gain,
            f"layers.{layer}.mlp.up_proj": up,
            f"layers.{layer}.mlp.down_proj": down,
        }
    return {f"model.{name}.weight": weight for name, weight in modules.items()}


def _matrices(recipe: LadderRecipe, weights: Weights, layer: int) -> list[NDArray[Any]]:
    """q, k, v, o, up and down, each [out, in], with the attention's scale folded in."""
    qkv, o, up, down = (weights[f"layers.{layer}.{name}"] for name in ("qkv", "o", "up", "down"))
    return [*np.split(qkv, 3), o / math.sqrt(2 * recipe.layers), up, down.T]


def _turned_back(rows: NDArray[Any], heads: int) -> NDArray[Any]:
    """Our RoPE turns the other way. Negating each head's second half makes up for that."""
    size = len(rows) // heads
    return (np.where(np.arange(len(rows)) % size < size // 2, rows.T, -rows.T)).T
