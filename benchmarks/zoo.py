"""Unmodified models with random weights, and a batch for each: `model(**batch).loss` is the loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

Batch = dict[str, Tensor]

IGNORED_LABEL = -100
# Misaligned like GPT-2's, and large enough to hold bytes.
SMALL_VOCABULARY = 503
SMALL_BATCH = (4, 32)
SMALL_ENCODER = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128}
NARROW = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
LLAMA = NARROW | {"vocab_size": 49152, "num_hidden_layers": 12}
CLASSIFIER = {"num_labels": 1000, "problem_type": "single_label_classification"}


@dataclass(frozen=True)
class Entry:
    make: Callable[[bool, bool], tuple[nn.Module, Batch]]

    def build(
        self, *, small: bool = False, device: str | torch.device = "cpu", dropout: bool = True, whole: bool = True
    ) -> tuple[nn.Module, Batch]:
        """Seed PyTorch and return the model, in training mode, with its batch.

        `small` gives two narrow layers. `dropout` keeps the rates of the model's default config. `whole` spells
        out GPT-2's `loss_type`, since transformers' warning about its absence ends the graph before the loss.
        """
        torch.manual_seed(0)
        with torch.device(device):
            model, batch = self.make(small, dropout)
        if whole and isinstance(model, transformers.GPT2LMHeadModel):
            model.loss_type = "ForCausalLM"
        # Some constructors name the CPU explicitly.
        return model.to(device).train(), batch


def _instantiate(model_class: Any, dropout: bool, **settings: Any) -> Any:
    config = model_class.config_class(**settings)
    for name, value in config.to_dict().items():
        if not dropout and "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    # As in transformers' Trainer: training keeps no keys and values.
    config.use_cache = False
    return model_class(config)


def _gpt2(small: bool, dropout: bool, padded: bool = False) -> tuple[nn.Module, Batch]:
    tiny = {"n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": SMALL_VOCABULARY}
    settings = tiny | {"bos_token_id": 0, "eos_token_id": 0} if small else {}
    model = _instantiate(transformers.GPT2LMHeadModel, dropout, **settings)
    rows, length = SMALL_BATCH if small else (8, 1024)
    tokens = torch.randint(model.config.vocab_size, (rows, length))
    if not padded:
        return model, {"input_ids": tokens, "labels": tokens.clone()}
    is_text = torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]
    labels = tokens.masked_fill(~is_text, IGNORED_LABEL)
    return model, {"input_ids": tokens, "attention_mask": is_text.long(), "labels": labels}


def _llama(small: bool, dropout: bool) -> tuple[nn.Module, Batch]:
    tiny = SMALL_ENCODER | {"num_key_value_heads": 2, "vocab_size": SMALL_VOCABULARY}
    model = _instantiate(transformers.LlamaForCausalLM, dropout, **(tiny if small else LLAMA))
    tokens = torch.randint(model.config.vocab_size, SMALL_BATCH if small else (8, 1024))
    return model, {"input_ids": tokens, "labels": tokens.clone()}


def _bert(small: bool, dropout: bool) -> tuple[nn.Module, Batch]:
    settings = SMALL_ENCODER | {"vocab_size": SMALL_VOCABULARY} if small else {}
    model = _instantiate(transformers.BertForMaskedLM, dropout, **settings)
    tokens = torch.randint(model.config.vocab_size, SMALL_BATCH if small else (16, 512))
    return model, {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(tokens.shape) > 0.15, IGNORED_LABEL)}


def _t5(small: bool, dropout: bool) -> tuple[nn.Module, Batch]:
    tiny = {"num_layers": 2, "d_model": 64, "d_kv": 16, "num_heads": 4, "d_ff": 128, "vocab_size": SMALL_VOCABULARY}
    settings = tiny if small else {}
    model = _instantiate(transformers.T5ForConditionalGeneration, dropout, decoder_start_token_id=0, **settings)
    rows, length = SMALL_BATCH if small else (16, 512)
    vocabulary = model.config.vocab_size
    source, target = torch.randint(vocabulary, (rows, length)), torch.randint(vocabulary, (rows, length // 4))
    return model, {"input_ids": source, "labels": target}


def _images(small: bool) -> Batch:
    count, side = (4, 32) if small else (64, 224)
    return {"pixel_values": torch.randn(count, 3, side, side), "labels": torch.randint(1000, (count,))}


def _vit(small: bool, dropout: bool) -> tuple[nn.Module, Batch]:
    settings = SMALL_ENCODER | {"image_size": 32, "patch_size": 8} if small else {}
    return _instantiate(transformers.ViTForImageClassification, dropout, **CLASSIFIER, **settings), _images(small)


def _resnet(small: bool, dropout: bool) -> tuple[nn.Module, Batch]:
    settings = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]} if small else {}
    return _instantiate(transformers.ResNetForImageClassification, dropout, **CLASSIFIER, **settings), _images(small)


class LSTMOutput(NamedTuple):
    loss: Tensor


class LSTMLayer(nn.Module):
    """Written out, so that a compiler sees each cell's arithmetic rather than one library call."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(width, 4 * width)
        self.from_hidden = nn.Linear(width, 4 * width)

    def forward(self, sequence: Tensor) -> Tensor:
        hidden = cell = torch.zeros_like(sequence[:, 0])
        outputs = []
        for projected in self.from_input(sequence).unbind(1):
            remember, forget, candidate, output = (projected + self.from_hidden(hidden)).chunk(4, dim=1)
            cell = forget.sigmoid() * cell + remember.sigmoid() * candidate.tanh()
            hidden = output.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs, dim=1)


class LSTMLanguageModel(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Embedding(vocabulary, width), LSTMLayer(width), LSTMLayer(width), nn.Linear(width, vocabulary)
        )

    def forward(self, input_ids: Tensor, labels: Tensor) -> LSTMOutput:
        return LSTMOutput(nn.functional.cross_entropy(self.layers(input_ids).flatten(0, 1), labels.flatten()))


def _lstm(small: bool, dropout: bool) -> tuple[nn.Module, Batch]:
    vocabulary, width, shape = (SMALL_VOCABULARY, 32, (4, 4)) if small else (10000, 1024, (128, 32))
    batch = {"input_ids": torch.randint(vocabulary, shape), "labels": torch.randint(vocabulary, shape)}
    return LSTMLanguageModel(vocabulary, width), batch


ZOO = {
    "gpt2": Entry(_gpt2),
    "llama": Entry(_llama),
    "bert": Entry(_bert),
    "t5": Entry(_t5),
    "vit": Entry(_vit),
    "resnet": Entry(_resnet),
    "lstm": Entry(_lstm),
    "gpt2-padded": Entry(partial(_gpt2, padded=True)),
}
