"""The speedrun's GPT, for the recipes that no architecture of transformers computes exactly.

It is Llama with no gate in its MLP, and whichever departures its config asks for. This file is
copied beside the weights, and needs only torch and transformers.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

QUERY_BLOCK = 1024
"""Queries attend in blocks, so that no mask grows with the square of the length."""


class SpeedrunConfig(PretrainedConfig):
    model_type = "speedrun"

    vocab_size: int = 50304
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    max_position_embeddings: int = 1024
    positions: str = "rope"  # or "learned", or "half_rope", which turns half of each head
    hidden_act: str = "relu2"  # or "gelu"
    rms_norm_eps: float = 2.0**-23
    bias: bool = False
    own_head: bool = False  # or else the embedding serves as the head
    qk_norm: bool = False
    score_factor: float | None = None  # None is 1/√(head size)
    logit_cap: float | None = None
    algebraic_cap: bool = False  # u/√(1 + u²) in place of tanh
    window: int | None = None  # a token sees this far back, and only within its document
    document_token_id: int = 0  # opens a document, for the window


class Attention(nn.Module):
    def __init__(self, config: SpeedrunConfig, index: int) -> None:
        super().__init__()
        self.config, self.index, width = config, index, config.hidden_size
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(width, width, config.bias) for _ in range(4)
        )

    def forward(
        self, x: Tensor, angles: Tensor | None, opens: Tensor, real: Tensor, cache: Cache | None
    ) -> Tensor:
        """`opens` marks the tokens that open a document. `real` is false for padding."""
        config, heads = self.config, self.config.num_attention_heads
        q, k, v = (  # [B, heads, T, head size]
            linear(x).unflatten(-1, (heads, -1)).transpose(1, 2)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        if config.qk_norm:
            q, k = (F.rms_norm(each, each.shape[-1:], eps=config.rms_norm_eps) for each in (q, k))
        if angles is not None:
            q, k = rotate(q, angles), rotate(k, angles)
        if cache is not None:  # the marks ride with the keys, so that they follow a beam search
            marks = opens[:, None, :, None].expand(-1, heads, -1, -1).to(k)
            k, v = cache.update(torch.cat((k, marks), dim=-1), v, self.index)
            k, opens = k[..., :-1].contiguous(), k[:, 0, :, -1].bool()
        mixed = self._attend(q, k, v, opens.cumsum(1), real)
        out: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return out

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, documents: Tensor, real: Tensor) -> Tensor:
        length, window, blocks = k.size(2), self.config.window, []
        places, stop = torch.arange(length, device=q.device), length - q.size(2)
        for queries in q.split(QUERY_BLOCK, dim=2):
            start, stop = stop, stop + queries.size(2)
            keys = slice(max(start - (window or length), 0), stop)
            distance = places[start:stop, None] - places[keys]
            visible = (distance >= 0) & real[:, None, keys]
            if window:
                same = documents[:, start:stop, None] == documents[:, None, keys]
                visible = visible & same & (distance <= window)
            mask = (visible | (distance == 0))[:, None]  # padding sees itself, and yields no NaN
            blocks.append(
                F.scaled_dot_product_attention(
                    queries, k[:, :, keys], v[:, :, keys], mask, scale=self.config.score_factor
                )
            )
        return torch.cat(blocks, dim=2)


class MLP(nn.Module):
    def __init__(self, config: SpeedrunConfig) -> None:
        super().__init__()
        self.gelu, width = config.hidden_act == "gelu", config.hidden_size
        self.up_proj = nn.Linear(width, 4 * width, config.bias)
        self.down_proj = nn.Linear(4 * width, width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up_proj(x)
        out: Tensor = self.down_proj(F.gelu(x) if self.gelu else x.relu().square())
        return out


class Layer(nn.Module):
    def __init__(self, config: SpeedrunConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, index)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), *context)
        out: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return out


class Body(nn.Module):
    def __init__(self, config: SpeedrunConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        if config.positions == "learned":
            self.embed_positions = nn.Embedding(config.max_position_embeddings, width)
        self.layers = nn.ModuleList(Layer(config, i) for i in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)

    def forward(self, ids: Tensor, positions: Tensor, real: Tensor, cache: Cache | None) -> Tensor:
        x = self.embed_tokens(ids)
        if self.config.positions == "learned":
            x, angles = x + self.embed_positions(positions), None
        else:
            angles = positions[:, None, :, None] * self._frequencies().to(x.device)
        for layer in self.layers:
            x = layer(x, angles, ids == self.config.document_token_id, real, cache)
        hidden: Tensor = self.norm(x)
        return hidden

    def _frequencies(self) -> Tensor:
        size = self.config.hidden_size // self.config.num_attention_heads
        if self.config.positions == "half_rope":
            return F.pad(1024 ** -torch.linspace(0, 1, size // 4), (0, size // 4))
        frequencies: Tensor = 1 / 10_000 ** (torch.arange(0, size, 2) / size)
        return frequencies


class SpeedrunForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = SpeedrunConfig
    base_model_prefix = "model"

    def __init__(self, config: SpeedrunConfig) -> None:
        super().__init__(config)
        self.model = Body(config)
        if config.own_head:
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, config.bias)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        cache = kwargs.pop("past_key_values", cache)  # its name in earlier releases
        if use_cache and cache is None:
            cache = DynamicCache()
        seen = 0 if cache is None else cache.get_seq_length()
        places = torch.arange(seen + input_ids.size(1), device=input_ids.device)[None]
        positions = places[:, seen:] if position_ids is None else position_ids
        real = places >= 0 if attention_mask is None else attention_mask.bool()
        logits = self._head(self.model(input_ids, positions, real, cache)[:, -logits_to_keep:])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        outputs: Any = (loss, logits, cache)
        return CausalLMOutputWithPast(*outputs)

    def _head(self, x: Tensor) -> Tensor:
        config = self.config
        x = self.lm_head(x) if config.own_head else F.linear(x, self.model.embed_tokens.weight)
        if config.logit_cap:
            u = x.float() / config.logit_cap
            x = config.logit_cap * (u * (1 + u * u).rsqrt() if config.algebraic_cap else u.tanh())
        return x


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1).to(x.dtype)
