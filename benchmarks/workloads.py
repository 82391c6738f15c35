"""Training jobs as people run them: unedited models with random weights, and their batches."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from benchmarks.handwritten import Diffusion, Tuned
from benchmarks.training import LossOf
from benchmarks.zoo import IGNORED_LABEL, LLAMA, NARROW, SMALL_BATCH, SMALL_VOCABULARY

BILLION = {
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8},
    **{"vocab_size": 128256, "num_hidden_layers": 16, "tie_word_embeddings": True},
}
SMALL = {
    **{"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"vocab_size": SMALL_VOCABULARY, "num_hidden_layers": 2, "bos_token_id": 1, "eos_token_id": 2},
}


@dataclass(frozen=True)
class Job:
    model: nn.Module
    loss_of: LossOf
    # The batches that it cycles through, if they are to be seen before it is timed.
    batches: int = 1
    # Where given, these modules are compiled each on its own, and the model around them is not.
    parts: Sequence[nn.Module] = ()

    def compiled(self, compile_: Callable[[Any], Any]) -> Any:
        if not self.parts:
            return compile_(self.model)
        shared = {id(tensor): tensor for tensor in (*self.model.parameters(), *self.model.buffers())}
        return copy.deepcopy(self.model, shared | {id(part): compile_(part) for part in self.parts})


def transformer(model_class: Any, small: bool, **settings: Any) -> Any:
    return model_class(model_class.config_class(use_cache=False, **settings | (SMALL if small else {})))


def _tokens(model: Any, small: bool, rows: int, length: int) -> Tensor:
    return torch.randint(5, model.config.vocab_size, SMALL_BATCH if small else (rows, length))


def _language(model: Any, small: bool, rows: int, length: int) -> Job:
    tokens = _tokens(model, small, rows, length)
    return Job(model, lambda forward, _: forward(input_ids=tokens, labels=tokens).loss)


def _gpt2(small: bool) -> Job:
    return _language(transformer(transformers.GPT2LMHeadModel, small), small, 8, 1024)


def _llama(small: bool) -> Job:
    return _language(transformer(transformers.LlamaForCausalLM, small, **LLAMA), small, 8, 1024)


def _blocks(small: bool) -> Job:
    whole = _llama(small)
    return Job(whole.model, whole.loss_of, parts=whole.model.model.layers)


def _bert(small: bool) -> Job:
    return _language(transformer(transformers.BertForMaskedLM, small), small, 16, 512)


def _billion(small: bool) -> Job:
    return _language(transformer(transformers.LlamaForCausalLM, small, **BILLION).bfloat16(), small, 2, 2048)


def _lora(small: bool) -> Job:
    import peft

    base = _billion(small)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    return Job(peft.get_peft_model(base.model, config), base.loss_of)


def _checkpointed(small: bool) -> Job:
    job = _billion(small)
    job.model.gradient_checkpointing_enable()
    return job


def _float8(small: bool) -> Job:
    from torchao.float8 import convert_to_float8_training

    job = _billion(small)
    convert_to_float8_training(job.model, module_filter_fn=lambda _, name: "lm_head" not in name)
    return job


def _padded(longests: Sequence[int], repeats: bool, small: bool) -> Job:
    """Instruction tuning: a batch is padded to its longest row, and the first half of each row has no labels."""
    model, batches = transformer(transformers.LlamaForCausalLM, small, **LLAMA), []
    for longest in longests:
        tokens = torch.randint(5, model.config.vocab_size, (4, longest // 8) if small else (8, longest))
        place, lengths = torch.arange(tokens.shape[1]), torch.linspace(0.25, 1, len(tokens))[:, None] * tokens.shape[1]
        labels = tokens.masked_fill((place >= lengths) | (place < lengths / 2), IGNORED_LABEL)
        batches.append({"input_ids": tokens, "attention_mask": (place < lengths).long(), "labels": labels})
    return Job(
        model, lambda forward, step: forward(**batches[step % len(batches)]).loss, len(batches) if repeats else 1
    )


def _packed(small: bool) -> Job:
    """Documents of 512 tokens, packed into rows and told apart by their positions."""
    model = transformer(transformers.LlamaForCausalLM, small, **LLAMA)
    tokens = _tokens(model, small, 2, 4096)
    positions = (torch.arange(tokens.shape[1]) % (16 if small else 512)).expand_as(tokens).contiguous()
    return Job(model, lambda forward, _: forward(input_ids=tokens, position_ids=positions, labels=tokens).loss)


def _gemma(small: bool) -> Job:
    sizes = {"vocab_size": 262144, "hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 12}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512}
    return _language(transformer(transformers.Gemma3ForCausalLM, small, **sizes, **heads), small, 2, 2048)


def _capped(small: bool) -> Job:
    """Gemma 2 as its authors advise training it: attention written out, with soft-capped scores."""
    sizes = NARROW | {"vocab_size": 32000, "num_hidden_layers": 8, "head_dim": 64, "query_pre_attn_scalar": 64}
    model = transformer(
        transformers.Gemma2ForCausalLM, small, sliding_window=1024, attn_implementation="eager", **sizes
    )
    return _language(model, small, 4, 2048)


def _experts(small: bool) -> Job:
    sizes = {"vocab_size": 32000, "hidden_size": 768, "moe_intermediate_size": 512, "num_hidden_layers": 6}
    counts = {"num_attention_heads": 12, "num_key_value_heads": 4, "num_experts": 16, "num_experts_per_tok": 4}
    model = transformer(transformers.Qwen3MoeForCausalLM, small, **sizes, **counts)
    return _language(model.bfloat16(), small, 8, 1024)


def _whisper(small: bool) -> Job:
    width, layers, frames = (128, 2, 64) if small else (512, 6, 3000)
    half = {"layers": layers, "attention_heads": 8, "ffn_dim": 4 * width}
    halves = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in half.items()}
    config = transformers.WhisperConfig(d_model=width, max_source_positions=frames // 2, use_cache=False, **halves)
    labels = torch.randint(5, 50000, SMALL_BATCH if small else (16, 128))
    audio = torch.randn(len(labels), 80, frames)
    model = transformers.WhisperForConditionalGeneration(config)
    return Job(model, lambda forward, _: forward(input_features=audio, labels=labels).loss)


def _convnext(small: bool) -> Job:
    import timm

    count, side = (2, 32) if small else (64, 224)
    images = torch.randn(count, 3, side, side).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, (count,))
    model = timm.create_model("convnext_tiny", **({"depths": (1, 1, 2, 1)} if small else {}))
    return Job(model.to(memory_format=torch.channels_last), lambda forward, _: F.cross_entropy(forward(images), labels))


def _tuned(small: bool) -> Job:
    model = Tuned(512, 128, 2) if small else Tuned(50304, 768, 12)
    tokens = torch.randint(5, SMALL_VOCABULARY if small else 50257, SMALL_BATCH if small else (16, 1024))
    return Job(model, lambda forward, _: forward(tokens))


def _diffusion(small: bool) -> Job:
    x = torch.randn((*SMALL_BATCH, 128) if small else (64, 256, 768))
    condition = torch.randn(len(x), x.shape[-1])
    return Job(Diffusion(x.shape[-1], 2 if small else 12), lambda forward, _: forward(x, condition))


JOBS: dict[str, Callable[[bool], Job]] = {
    "gpt2": _gpt2,
    "llama": _llama,
    "bert": _bert,
    "tuned": _tuned,
    "billion": _billion,
    "lora": _lora,
    "checkpointed": _checkpointed,
    "padded": partial(_padded, (1000, 872, 936, 1016, 808), True),
    "packed": _packed,
    "gemma": _gemma,
    "capped": _capped,
    "experts": _experts,
    "convnext": _convnext,
    "diffusion": _diffusion,
    "blocks": _blocks,
    "whisper": _whisper,
}
# These stay out of the geometric mean. In `ragged` no length comes twice.
OTHER_JOBS: dict[str, Callable[[bool], Job]] = {
    "ragged": partial(_padded, [700 + 131 * step % 317 for step in range(80)], False),
    "float8": _float8,
}


def build(name: str, small: bool, device: str) -> Job:
    """`small` gives two narrow layers and short inputs."""
    torch.manual_seed(0)
    with torch.device(device):
        job = (JOBS | OTHER_JOBS)[name](small)
    # Some constructors name the CPU explicitly.
    job.model.to(device).train()
    return job
