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
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.collation import batches, flattened
from benchmarks.handwritten import Diffusion, Preference, Tuned
from benchmarks.training import LossOf
from benchmarks.zoo import IGNORED_LABEL, NARROW, SMALL_BATCH, SMALL_VOCABULARY, ZOO

BILLION = {
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8},
    **{"vocab_size": 128256, "num_hidden_layers": 16, "tie_word_embeddings": True},
}
# The layers of a 7B model. The vocabulary is small, so that a few layers weigh about as they do in the whole model.
WIDE = BILLION | {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 32768, "tie_word_embeddings": False}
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

    def compiled(self, compile_: Callable[[Any], Any], attention: str | None = None) -> Any:
        """The model itself stays as it is, for the check against eager."""
        if not self.parts and not attention:
            return compile_(self.model)
        shared = {id(tensor): tensor for tensor in (*self.model.parameters(), *self.model.buffers())}
        model = copy.deepcopy(self.model, shared)
        if attention:
            transformers.AttentionInterface.register("maskless", _without_a_mask)
            model.config._attn_implementation = attention
        for name in (name for name, module in self.model.named_modules() if module in self.parts):
            model.set_submodule(name, compile_(model.get_submodule(name)))
        return model if self.parts else compile_(model)


def _without_a_mask(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _: Any = None, **rest: Any) -> Any:
    """What current releases of transformers and torch run under a plain causal mask."""
    return sdpa_attention_forward(module, query, key, value, None, **rest)


def transformer(model_class: Any, small: bool, **settings: Any) -> Any:
    return model_class(model_class.config_class(use_cache=False, **settings | (SMALL if small else {})))


def _tokens(model: Any, small: bool, rows: int, length: int) -> Tensor:
    return torch.randint(5, model.config.vocab_size, SMALL_BATCH if small else (rows, length))


def _language(model: Any, small: bool, rows: int, length: int) -> Job:
    tokens = _tokens(model, small, rows, length)
    return Job(model, lambda forward, _: forward(input_ids=tokens, labels=tokens).loss)


def _from_the_zoo(name: str, small: bool) -> Job:
    """Every token has a label."""
    model, batch = ZOO[name].make(small, True)
    return Job(model, lambda forward, _: forward(input_ids=batch["input_ids"], labels=batch["input_ids"]).loss)


def _blocks(small: bool) -> Job:
    whole = _from_the_zoo("llama", small)
    return Job(whole.model, whole.loss_of, parts=whole.model.model.layers)


def _billion(small: bool) -> Job:
    return _language(transformer(transformers.LlamaForCausalLM, small, **BILLION).bfloat16(), small, 2, 2048)


def _adapted(model: nn.Module) -> nn.Module:
    import peft

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def _lora(small: bool) -> Job:
    base = _billion(small)
    return Job(_adapted(base.model), base.loss_of)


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
    model, data = ZOO["llama"].make(small, True)[0], []
    for longest in longests:
        tokens = torch.randint(5, model.config.vocab_size, (4, longest // 8) if small else (8, longest))
        place, lengths = torch.arange(tokens.shape[1]), torch.linspace(0.25, 1, len(tokens))[:, None] * tokens.shape[1]
        labels = tokens.masked_fill((place >= lengths) | (place < lengths / 2), IGNORED_LABEL)
        data.append({"input_ids": tokens, "attention_mask": (place < lengths).long(), "labels": labels})
    return Job(model, lambda forward, step: forward(**data[step % len(data)]).loss, len(data) if repeats else 1)


def _packed(small: bool) -> Job:
    """Documents of 512 tokens, packed into rows and told apart by their positions."""
    model, _ = ZOO["llama"].make(small, True)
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


def _wide(small: bool, layers: int = 4) -> Job:
    model = transformer(transformers.LlamaForCausalLM, small, **WIDE | {"num_hidden_layers": layers})
    return _language(model.bfloat16(), small, 1, 4096)


def _collated(model: Any, small: bool, rows: int, longest: int, **settings: Any) -> list[dict[str, Tensor]]:
    return batches(model.config.vocab_size, *((4, 64, 3) if small else (rows, longest, 40)), **settings)


def _chat(small: bool, prepare: Callable[[Any], Any] = dict) -> Job:
    """LoRA with checkpoints, on padded batches of changing length."""
    model = _wide(small, 6).model
    model.gradient_checkpointing_enable()
    data = list(map(prepare, _collated(model, small, 8, 1536)))
    return Job(_adapted(model), lambda forward, step: forward(**data[step % len(data)]).loss, len(data))


def _preference(small: bool) -> Job:
    sizes = {"vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
    model = transformer(transformers.Qwen2ForCausalLM, small, **sizes, **heads).bfloat16()
    data = _collated(model, small, 8, 1024)
    return Job(Preference(model), lambda forward, step: forward(**data[step % len(data)]), len(data))


def _embedder(small: bool) -> Job:
    """Contrastive training of a sentence encoder: two calls a step, on short and on long texts."""
    config = transformers.BertConfig(**SMALL if small else {"num_hidden_layers": 8})
    model = transformers.BertModel(config, add_pooling_layer=False)
    texts = [_collated(model, small, 64, longest, has_labels=False) for longest in (48, 256)]

    def loss_of(forward: Callable[..., Any], step: int) -> Tensor:
        pair = [data[step % len(data)] for data in texts]
        sums = ((forward(**each).last_hidden_state * each["attention_mask"][..., None]).sum(1) for each in pair)
        queries, passages = (F.normalize(each, dim=-1) for each in sums)
        return F.cross_entropy(20 * queries @ passages.T, torch.arange(len(queries), device=queries.device))

    return Job(model, loss_of, len(texts[0]))


def _deberta(small: bool) -> Job:
    sizes = {"vocab_size": 30000, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    relative = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    shared = {"share_att_key": True, "position_biased_input": False, "num_hidden_layers": 6}
    model = transformer(transformers.DebertaV2ForSequenceClassification, small, **sizes, **relative, **shared)
    batch = _collated(model, small, 16, 512, has_labels=False)[0]
    labels = torch.randint(2, batch["input_ids"].shape[:1])
    return Job(model, lambda forward, _: forward(**batch, labels=labels).loss)


def _sinks(small: bool) -> Job:
    sizes = {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 4}
    counts = {"num_attention_heads": 16, "num_key_value_heads": 2, "num_local_experts": 16}
    return _language(transformer(transformers.GptOssForCausalLM, small, **sizes, **counts).bfloat16(), small, 4, 2048)


def _speech(small: bool) -> Job:
    settings = {"layerdrop": 0.0, "mask_time_prob": 0.0} | ({"conv_dim": [16] * 7} if small else {})
    model = transformer(transformers.Wav2Vec2ForSequenceClassification, small, **settings)
    audio = torch.randn((2, 4000) if small else (16, 80000))
    labels = torch.randint(2, audio.shape[:1])
    return Job(model, lambda forward, _: forward(audio, labels=labels).loss)


def _clip(small: bool) -> Job:
    tower = SMALL | {"image_size": 64} if small else {"num_hidden_layers": 6}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=tower, vision_config=tower))
    tokens = _tokens(model.text_model, small, 256, 77)
    images = torch.randn(len(tokens), 3, *[model.config.vision_config.image_size] * 2)
    return Job(model, lambda forward, _: forward(input_ids=tokens, pixel_values=images, return_loss=True).loss)


def _unet(small: bool) -> Job:
    import diffusers

    down, up = ("CrossAttnDownBlock2D", "DownBlock2D"), ("UpBlock2D", "CrossAttnUpBlock2D")
    blocks = {"down_block_types": down, "up_block_types": up, "block_out_channels": (32, 64) if small else (320, 640)}
    model = diffusers.UNet2DConditionModel(layers_per_block=1, cross_attention_dim=768, **blocks)
    x = torch.randn((2, 4, 16, 16) if small else (8, 4, 64, 64))
    times, text = torch.randint(1000, x.shape[:1]), torch.randn(len(x), 77, 768)
    return Job(model, lambda forward, _: F.mse_loss(forward(x, times, text).sample.float(), x))


def _flux(small: bool) -> Job:
    import diffusers

    rows, layers, heads = (64, 1, 1) if small else (4096, 2, 24)
    model = diffusers.FluxTransformer2DModel(num_layers=layers, num_single_layers=2 * layers, num_attention_heads=heads)
    x, text = torch.randn(1, rows, 64), torch.randn(1, rows // 8, 4096)
    given = {"timestep": torch.rand(1), "pooled_projections": torch.randn(1, 768), "encoder_hidden_states": text}
    given |= {"img_ids": torch.randint(64, (rows, 3)).float(), "txt_ids": torch.zeros(rows // 8, 3)}

    def loss_of(forward: Callable[..., Any], _: int) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):  # on the CPU too, as the weights are in bfloat16
            return F.mse_loss(forward(x, **given).sample.float(), x)

    return Job(_adapted(model.bfloat16()), loss_of)


def _single(small: bool) -> Job:
    """A small transformer in plain float32, as much research code has it."""
    layer = nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True)
    x = torch.randn(*SMALL_BATCH if small else (64, 200), 256)

    def loss_of(forward: Callable[..., Any], _: int) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.mse_loss(forward(x), x)

    return Job(nn.TransformerEncoder(layer, 2 if small else 6), loss_of)


JOBS: dict[str, Callable[[bool], Job]] = {
    **{name: partial(_from_the_zoo, name) for name in ("gpt2", "llama", "bert")},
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
    "wide": _wide,
    "chat": _chat,
    "preference": _preference,
    "embedder": _embedder,
    "deberta": _deberta,
    "speech": _speech,
    "unet": _unet,
    "clip": _clip,
    "sinks": _sinks,
    "single": _single,
    "flux": _flux,
}
# The jobs for which each setting of transformers' attention gives the same results. Only plain causal or full
# attention can do without a mask.
ATTENTION_SETTINGS = {
    "maskless": ("gpt2", "llama", "bert", "billion", "lora", "wide", "checkpointed", "experts", "blocks"),
    "flex_attention": ("padded", "ragged", "packed", "gemma", "capped", "chat", "chat-flat", "sinks"),
}
# These stay out of the geometric mean. In `ragged` no length comes twice.
OTHER_JOBS: dict[str, Callable[[bool], Job]] = {
    "ragged": partial(_padded, [700 + 131 * step % 317 for step in range(80)], False),
    "float8": _float8,
    "chat-flat": partial(_chat, prepare=flattened),
}


def build(name: str, small: bool, device: str) -> Job:
    """`small` gives two narrow layers and short inputs."""
    torch.manual_seed(0)
    with torch.device(device):
        job = (JOBS | OTHER_JOBS)[name](small)
    # Some constructors name the CPU explicitly.
    job.model.to(device).train()
    return job
