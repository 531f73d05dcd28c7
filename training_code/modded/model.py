"""The record's network, from tokens to the state that the head reads."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training_code.engine.runtime import to_device
from training_code.modded import rotary
from training_code.modded.attention import Attention, Reach, Role, scale_matrices
from training_code.modded.embeddings import Smear, bigram_rows
from training_code.modded.head import CAP
from training_code.modded.parts import Gate, Table, rms, scalar, uniform, weighted_sum, zeros
from training_code.modded.windowed import Banded, Windowed
from training_code.ops.mlp import Mlp, plain_mlp
from training_code.recipes.modded import ModdedRecipe
from training_code.recipes.modded_schedule import Windows

ROLES = (
    Role(paired=True, value_embedding=True),
    Role(value_embedding=True),
    Role(paired=True),
    Role(long=True),
    Role(),
    Role(paired=True),
    None,  # no attention: the skip connection takes its place
    Role(),
    Role(value_embedding=True),
    Role(paired=True, value_embedding=True),
    Role(long=True, value_embedding=True),
)
SKIP_FROM, SKIP_TO, BACKOUT_FROM = 3, 6, 7


class MLP(nn.Module):
    """ReLU² beats GELU, and is cheaper."""

    def __init__(self, width: int, form: Mlp) -> None:
        super().__init__()
        self.form = form
        self.up = uniform(4 * width, width, gain=0.5)
        self.down = zeros(4 * width, width)  # like `up`, so that NorMuon's rows are the neurons

    def forward(self, x: Tensor) -> Tensor:
        return self.form(x, self.up, self.down)


class ModdedLayer(nn.Module):
    def __init__(self, recipe: ModdedRecipe, role: Role | None, mlp: Mlp) -> None:
        super().__init__()
        self.resid_scale = scalar(1.1)
        self.x0_scale = scalar(0.0)
        self.bigram_scale = scalar(0.1)
        self.attention = Attention(recipe, role) if role else None
        self.mlp = MLP(recipe.width, mlp)

    def forward(
        self,
        x: Tensor,
        x0: Tensor,
        bigram: Tensor,
        attention: Callable[[Attention, Tensor], Tensor],
    ) -> Tensor:
        # Embedding shortcuts: every layer sees the token afresh, so none has to carry it along.
        x = weighted_sum((self.resid_scale, x), (self.x0_scale, x0), (self.bigram_scale, bigram))
        if self.attention is not None:
            x = x + attention(self.attention, rms(x))
        out: Tensor = x + self.mlp(rms(x))
        return out


class ModdedGPT(nn.Module):
    def __init__(
        self, recipe: ModdedRecipe, dtype: torch.dtype = torch.float32, mlp: Mlp = plain_mlp
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self.head = nn.Parameter(0.005 * torch.randn(recipe.padded_vocab, recipe.width))
        self.embed = Table(recipe.padded_vocab, recipe.width)
        self.embed.weight.detach().copy_(self.head.detach())  # the optimizer keeps them tied
        self.smear = Smear()
        self.bigram = Table(recipe.bigram_rows, recipe.width)
        self.layers = nn.ModuleList(ModdedLayer(recipe, role, mlp) for role in ROLES)
        self.skip_gate = Gate()
        self.skip_logit = scalar(-1.5)
        self.backout_scale = scalar(0.5)
        for parameter in self.parameters():
            if parameter.ndim:
                parameter.data = parameter.data.to(dtype)

    def forward(self, tokens: Tensor, reach: Reach, attend: Windowed) -> Tensor:
        """[B, T] to [B, T, D]. Of all the parts, only `attend` knows where documents end."""
        x = x0 = rms(self.smear(self.embed(tokens)))
        bigram = self.bigram(bigram_rows(tokens, self.recipe.bigram_rows))
        scaled = scale_matrices(
            [layer.attention for layer in self.layers if isinstance(layer.attention, Attention)]
        )

        def attention(layer: Attention, x: Tensor) -> Tensor:
            return layer.forward(x, scaled[layer], tokens, reach, attend)

        outputs: list[Tensor] = []
        for index, layer in enumerate(self.layers):
            if index == SKIP_TO:  # Skip connection: reuses what the first long window found.
                x = x + 2 * self.skip_logit.sigmoid() * self.skip_gate(x0) * outputs[SKIP_FROM]
            x = layer(x, x0, bigram, attention)
            outputs.append(x)
        # Backout: removes what the earlier layers wrote as context, and not as a prediction.
        return rms(x - self.backout_scale * outputs[BACKOUT_FROM])

    def reach(self, windows: Windows, tokens: int) -> Reach:
        """For micro-batches of that many tokens."""
        radians = rotary.frequencies(self.recipe.head_dim, windows.growths)
        radians = to_device(radians, self.head.device)
        return Reach(
            short_window=windows.short,
            long_window=windows.long,
            scale=windows.attn_scale,
            rotation=rotary.Rotation.of(radians, tokens, 1, self.head.dtype),
            paired_rotation=rotary.Rotation.of(radians, tokens, 2, self.head.dtype),
        )

    def document_starts(self, tokens: Tensor) -> Tensor:
        starts = tokens == self.recipe.bos
        starts[:, 0] = True
        return starts

    def hidden(self, tokens: Tensor) -> Tensor:
        """[B, T, D] for any [B, T] tokens, with the windows of the final validation."""
        length = tokens.size(1)
        reach = self.reach(self.recipe.schedule.windows(self.recipe.steps), length)
        attend = Banded(self.document_starts(tokens).cpu(), length, tokens.device)
        return self.forward(tokens, reach, attend)

    def logits(self, hidden: Tensor) -> Tensor:
        return CAP(F.linear(hidden, self.head).float()) + CAP.limit
