"""Models as an expert writes them, with no library: heads of 64, one QKV matmul, no dropout."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, is_causal: bool) -> None:
        super().__init__()
        self.is_causal, self.norms = is_causal, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = (each.unflatten(-1, (-1, 64)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(self.norms[0](x))
        return x + self.mlp(self.norms[1](x))


class Tuned(nn.Module):
    """GPT-2 with an aligned vocabulary. It returns only the loss."""

    def __init__(self, vocabulary: int, width: int, layers: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Parameter(torch.zeros(1024, width))
        self.blocks = nn.Sequential(*(Block(width, True) for _ in range(layers)), nn.LayerNorm(width))
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        logits = F.linear(self.blocks(self.words(tokens) + self.places[: tokens.shape[1]]), self.words.weight)
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


class ModulatedBlock(Block):
    def __init__(self, width: int) -> None:
        super().__init__(width, False)
        self.modulation = nn.Linear(width, 6 * width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        a, b, c, d, e, f = self.modulation(F.silu(condition))[:, None].chunk(6, -1)
        x = x + c * self.attend(self.norms[0](x) * (1 + a) + b)
        return x + f * self.mlp(self.norms[1](x) * (1 + d) + e)


class Diffusion(nn.Module):
    """A diffusion transformer, whose norms a condition scales and shifts."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(ModulatedBlock(width) for _ in range(layers))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, condition)
        return x.square().mean()


class Preference(nn.Module):
    """DPO, with the reference's log-probabilities computed beforehand."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
        logits, labels = self.model(input_ids=input_ids, attention_mask=attention_mask).logits[:, :-1], labels[:, 1:]
        picked = logits.float().log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        chosen, rejected = ((picked * (labels >= 0)).sum(-1) / (labels >= 0).sum(-1)).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()
