"""The attention rewrites on Dynamo's graph: which calls they leave, and that results and gradients are eager's."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from benchmarks.zoo import ZOO
from fusecut.frontend import record
from fusecut.frontend.autograd.session import Session
from fusecut.frontend.backend import compile_graph
from fusecut.frontend.graphs.dynamo_graph import example, op_name, with_bodies
from fusecut.frontend.rewrites.attention import masks
from fusecut.pipelines.options import Options
from tests.support import Observed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
sdpa = F.scaled_dot_product_attention
LOWEST = torch.finfo(torch.float32).min


@pytest.fixture(autouse=True)
def watching_variants(monkeypatch: pytest.MonkeyPatch) -> None:
    def compile_variant(session: Session, original: fx.GraphModule, real: Any = Session.compile) -> Callable[..., Any]:
        watcher = Backend.current
        watcher.before_compiling(session.example_inputs)
        compiled = real(session, original) if watcher.aot else session.gm
        watcher.graphs.append(session.gm)

        def run(*args: Any) -> Any:
            watcher.last = session.gm
            return compiled(*args)

        return run

    monkeypatch.setattr(Session, "compile", compile_variant)


class Backend:
    """Records each variant and which ran last. With `aot` it is compiled, and otherwise its rewritten graph runs."""

    current: "Backend"

    def __init__(self, aot: bool = False, **options: bool) -> None:
        self.aot, self.options = aot, options
        self.graphs: list[fx.GraphModule] = []
        self.record = record.Record()
        Backend.current = self

    def __call__(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        with record.recording() as self.record:
            return compile_graph(gm, inputs, Options(**self.options, without=("generate-attention",)))

    def before_compiling(self, inputs: Sequence[Any]) -> None:
        pass

    @property
    def ops(self) -> list[str]:
        return [node.name for node in Observed(self.record, []).nodes()]

    @property
    def refusals(self) -> str:
        return " ".join(refusal.reason for refusal in self.record.refusals)

    @property
    def calls(self) -> list[fx.Node]:
        return [node for node in self.last.graph.nodes if op_name(node) == "scaled_dot_product_attention"]

    @property
    def forms(self) -> list[str]:
        return [
            "causal" if call.kwargs["is_causal"] else "plain" if call.kwargs["attn_mask"] is None else "masked"
            for call in self.calls
        ]


def operands(queries: int = 8, keys: int = 8, heads: int = 4, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    shapes = [(2, queries, 4, 16), (2, keys, heads, 16), (2, keys, heads, 16)]
    return [torch.randn(shape, device=DEVICE, dtype=dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def check(function: Callable[..., Any], compiled: Callable[..., Any], *args: Tensor, strides: bool = True) -> None:
    leaves = [arg for arg in args if arg.requires_grad]
    expected, actual = function(*args), compiled(*args)
    tolerance = 1e-4 if expected.dtype == torch.float32 else 6e-2
    tangent = torch.randn_like(expected)
    assert not strides or actual.stride() == expected.stride()
    pairs = zip(*([result, *torch.autograd.grad(result, leaves, tangent)] for result in (actual, expected)))
    for got, wanted in pairs:
        torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance, equal_nan=True)


def run(function: Callable[..., Any], *args: Tensor, strides: bool = True, **settings: bool) -> Backend:
    backend = Backend(**settings)
    check(function, torch.compile(function, backend=backend, fullgraph=True), *args, strides=strides)
    return backend


@pytest.mark.parametrize(
    ("case", "form"),
    [("causal", "causal"), ("all", "plain"), ("window", "masked"), ("made inside", None), ("policy", None)],
)
def test_a_mask_that_a_checkpoint_is_given(case, form):
    def layer(q, k, v, mask):
        return sdpa(q.sin(), k, v, attn_mask=mask & mask if case == "made inside" else mask)

    def fn(q, k, v):
        row, column = positions(q, k)
        mask = {"all": row + column >= 0, "window": (column <= row) & (row < column + 3)}.get(case, column <= row)
        policy = {"context_fn": partial(create_selective_checkpoint_contexts, [])} if case == "policy" else {}
        return checkpoint(
            layer,
            checkpoint(layer, q, k, v, mask, use_reentrant=False, **policy),
            k,
            v,
            mask,
            use_reentrant=False,
            **policy,
        )

    backend = run(fn, *operands(), aot=True)
    calls = [node for body in with_bodies(backend.last) for node in body.graph.nodes if node.target is sdpa]
    masked = [node.kwargs["attn_mask"] is not None for node in calls]
    assert masked == [form not in ("causal", "plain")] * 2
    assert [node.kwargs.get("is_causal", False) for node in calls] == [form == "causal"] * 2


def positions(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return torch.arange(q.shape[-2], device=DEVICE)[:, None], torch.arange(k.shape[-2], device=DEVICE)


def filled_in_place(row: Tensor, column: Tensor) -> Tensor:
    mask = torch.zeros(len(row), len(column), device=DEVICE)
    mask.masked_fill_(column > row, -math.inf)
    return mask


def edited_through_a_view(row: Tensor, column: Tensor) -> Tensor:
    mask = column <= row
    mask[3][0] = False
    return mask


MASKS = {
    "causal": (lambda row, column: column <= row, 8, "causal"),
    "all": (lambda row, column: (row + column >= 0).expand(2, 1, -1, -1), 12, "plain"),
    "additive causal": (lambda row, column: torch.where(column <= row, 0.0, LOWEST), 8, "causal"),
    "additive zeros": (lambda row, column: (row + column) * 0.0, 8, "plain"),
    "filled in place": (filled_in_place, 8, "causal"),
    "top left": (lambda row, column: column <= row, 12, "causal"),
    "bottom right": (lambda row, column: column <= row + 4, 12, "masked"),
    "empty first row": (lambda row, column: column < row, 8, "masked"),
    "window": (lambda row, column: (column <= row) & (column > row - 7), 8, "masked"),
    "mild penalty": (lambda row, column: torch.where(column <= row, 0.0, -5.0), 8, "masked"),
    "ones and zeros added": (lambda row, column: (column <= row).float(), 8, "masked"),
    "first key for every query": (lambda row, column: column[None] <= 0, 8, "masked"),
    "edited through a view": (edited_through_a_view, 8, "masked"),
}


@pytest.mark.parametrize("name", MASKS)
def test_constant_masks(name: str) -> None:
    make, keys, form = MASKS[name]
    backend = run(lambda q, k, v: sdpa(q, k, v, make(*positions(q, k))), *operands(keys=keys), strides=DEVICE == "cpu")
    assert backend.forms == [form]
    if form != "masked":
        assert "arange" not in map(op_name, backend.last.graph.nodes)


@pytest.mark.parametrize(("window", "form"), [(8, "causal"), (7, "masked")])
def test_large_masks_are_read_in_blocks(window: int, form: str, tune) -> None:
    tune(mask_block_elements=48, max_mask_elements=48)

    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        row, column = positions(q, k)
        table = torch.arange(8, device=DEVICE)
        return sdpa(q, k, v, ((column <= row) & (table[(row,)] - column < window)).expand(2, 1, 8, 8))

    assert run(function, *operands()).forms == [form]


@pytest.mark.parametrize("dynamic", [False, True])
def test_inference_with_a_mask_made_like_an_activation(dynamic: bool) -> None:
    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q = q.sin()
        return sdpa(q, k, v, q.new_ones(q.size(2), k.size(2), dtype=torch.bool).tril())

    backend = Backend(aot=True)
    with torch.inference_mode():
        args = [operand.clone() for operand in operands()]
        torch.testing.assert_close(torch.compile(function, backend=backend, dynamic=dynamic)(*args), function(*args))
    assert backend.forms == ["causal"]


def test_a_random_mask_is_not_read() -> None:
    backend = Backend()
    torch.compile(lambda q, k, v: sdpa(q, k, v, torch.rand(8, 8, device=DEVICE) < 2), backend=backend)(*operands())
    assert backend.forms == ["masked"]


def padded(q: Tensor, k: Tensor, v: Tensor, is_text: Tensor) -> Tensor:
    row, column = positions(q, k)
    return sdpa(q, k, v, (column <= row) & is_text[:, None, None, :].bool())


@pytest.mark.parametrize("dynamic", [False, True])
def test_data_picks_the_variant(dynamic: bool) -> None:
    backend = Backend(aot=True)
    compiled = torch.compile(padded, backend=backend, dynamic=dynamic)
    for length, padding, form, variants in [(8, 0, "causal", 1), (9, 3, "masked", 2), (11, 0, "causal", 2)]:
        length = length if dynamic else 8
        is_text = torch.ones(2, length, dtype=torch.long, device=DEVICE)
        is_text[1, :padding] = 0
        check(padded, compiled, *operands(length, length), is_text)
        assert (backend.forms, len(backend.graphs)) == ([form], variants)


def test_useless_masks_are_read_rarely(monkeypatch: pytest.MonkeyPatch) -> None:
    reads, tests = [], masks._tests
    monkeypatch.setattr(masks, "_tests", lambda *args: reads.append(1) or tests(*args))
    compiled = torch.compile(padded, backend=Backend())
    for _ in range(100):
        compiled(*operands(), torch.tensor([[1] * 8, [1] * 5 + [0] * 3], device=DEVICE))
    assert 0 < len(reads) < 12


def test_a_mask_input_that_the_graph_writes_is_not_read() -> None:
    def function(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        mask[:, 5] = False
        return sdpa(q, k, v, mask)

    backend = Backend()
    torch.compile(function, backend=backend)(*operands(), torch.ones(8, 8, dtype=torch.bool, device=DEVICE))
    assert backend.forms == ["masked"]


def windowed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    row, column = positions(q, k)
    return sdpa(q, k, v, (column <= row) & (column > row - 10))


def test_sizes_pick_the_variant() -> None:
    backend = Backend(aot=True)
    compiled = torch.compile(windowed, backend=backend, dynamic=True)
    for length in (7, 10, 11, 9, 24):
        check(windowed, compiled, *operands(length, length))
        assert backend.forms == ["causal" if length <= 10 else "masked"]
    assert len(backend.graphs) == 2


def test_what_a_late_variant_assumes_is_checked() -> None:
    backend = Backend()

    def assume(inputs: Sequence[Any]) -> None:
        length = next(value for value in inputs if isinstance(value, Tensor)).shape[2]
        assert not backend.graphs or length < 20

    backend.before_compiling = assume
    compiled = torch.compile(windowed, backend=backend, dynamic=True)
    for length in (7, 12):
        check(windowed, compiled, *operands(length, length))
    assert backend.forms == ["masked"]
    with pytest.warns(UserWarning, match="runs in PyTorch"):
        check(windowed, compiled, *operands(24, 24))


@pytest.mark.parametrize("causal", [False, True])
def test_a_learned_bias_is_not_spread_over_the_batch(causal: bool) -> None:
    def function(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        row, column = positions(q, k)
        keep = (column <= row + (0 if causal else 8)).expand(2, 1, 8, 8)
        return sdpa(q, k, v, torch.where(keep, table.permute(2, 0, 1)[None], LOWEST)).contiguous()

    (call,) = run(function, *operands(), torch.randn(8, 8, 4, device=DEVICE, requires_grad=True)).calls
    mask = example(call.kwargs["attn_mask"])
    assert (mask.shape, mask.stride(-1)) == ((1, 4, 8, 8), 1)


def test_a_mask_that_stays_is_made_contiguous_once() -> None:
    def function(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
        mask = keep.t().expand(2, 1, 8, 8)
        return sdpa(sdpa(q, k, v, mask), k, v, mask).contiguous()

    backend = run(function, *operands(), torch.rand(8, 8, device=DEVICE) < 0.7, aot=True)
    (mask,) = {call.kwargs["attn_mask"] for call in backend.calls}
    assert (example(mask).shape, example(mask).stride(-1)) == ((1, 1, 8, 8), 1)
    assert sum("attention" in op for op in backend.ops) == 4


REPEATS = {
    "expand": (lambda x: x[:, :, None].expand(2, 2, 2, -1, 16).reshape(2, 4, -1, 16), True),
    "interleave": (lambda x: x.repeat_interleave(2, dim=1), True),
    "tile": (lambda x: x.repeat(1, 2, 1, 1), False),
    "expand in front": (lambda x: x[:, None].expand(2, 2, 2, -1, 16).reshape(2, 4, -1, 16), False),
}


@pytest.mark.parametrize("queries", [8, 1])
@pytest.mark.parametrize("name", REPEATS)
def test_repeated_heads(name: str, queries: int) -> None:
    repeat, is_dropped = REPEATS[name]

    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = positions(q, k)[1][None] < 5 if queries == 1 else None
        return sdpa(q, repeat(k), repeat(v), mask).transpose(1, 2).reshape(2, -1, 64) * 2

    (call,) = run(function, *operands(queries, heads=2, dtype=torch.bfloat16)).calls
    assert example(call.args[1]).shape[1] == (2 if is_dropped else 4)


@pytest.mark.parametrize("is_written_late", [False, True])
def test_heads_of_a_cache_stay_repeated_only_if_it_is_written_in_between(is_written_late: bool) -> None:
    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache = k.detach() * 2
        cache[:, :, 0] = 1
        keys, values = cache.repeat_interleave(2, dim=1), v.repeat_interleave(2, dim=1)
        if is_written_late:
            cache[:, :, 1] = 3
        return sdpa(q, keys, values).transpose(1, 2).reshape(2, -1, 64) + k.sum()

    (call,) = run(function, *operands(1, heads=2, dtype=torch.bfloat16)).calls
    assert example(call.args[1]).shape[1] == (4 if is_written_late else 2)


def test_heads_stay_repeated_without_a_fused_kernel() -> None:
    with sdpa_kernel(SDPBackend.MATH):
        backend = run(lambda q, k, v: sdpa(q, *(x.repeat_interleave(2, dim=1) for x in (k, v))), *operands(heads=2))
    assert not backend.calls[0].kwargs["enable_gqa"]


@pytest.mark.parametrize("case", ["plain", "an input", "written", "returned", "read again", "misaligned", "columns"])
def test_heads_are_not_made_contiguous_for_the_library(case: str) -> None:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys = k if case == "an input" else k.sin()
        keys = F.pad(keys, (1, 0))[..., 1:] if case == "misaligned" else keys
        copy = (keys.mT.contiguous().mT if case == "columns" else keys).contiguous()
        if case == "written":
            keys.mul_(2)
        result = sdpa(q.cos().contiguous(), copy, v.cos().contiguous()).transpose(1, 2).contiguous()
        return result + (copy.sum() if case == "read again" else 0), keys if case == "returned" else q

    backend, args = Backend(), operands(dtype=torch.bfloat16 if DEVICE == "cuda" else torch.float32)
    compiled = torch.compile(attend, backend=backend, fullgraph=True)
    check(lambda *args: attend(*args)[0], lambda *args: compiled(*args)[0], *args)
    assert [op_name(operand) == "contiguous" for operand in backend.calls[0].args] == [False, case != "plain", False]


def future(q: Tensor, k: Tensor, offset: int = 0) -> Tensor:
    row, column = positions(q, k)
    return column > row + offset


@pytest.mark.parametrize(
    ("name", "forms"),
    [
        ("gpt2", {"causal"}),
        ("gpt2-padded", {"masked"}),
        ("llama", {"causal"}),
        ("bert", {"plain"}),
        ("t5", {"masked", "plain"}),
    ],
)
@pytest.mark.slow
def test_transformers(name: str, forms: set[str]) -> None:
    model, batch = ZOO[name].build(small=True, device=DEVICE, dropout=False)
    backend = Backend()
    losses = [forward(**batch).loss for forward in (torch.compile(model, backend=backend), model)]
    actual, expected = ([loss, *torch.autograd.grad(loss, list(model.parameters()))] for loss in losses)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert set(backend.forms) == forms


def test_packed_sequences_stay_apart() -> None:
    model, batch = ZOO["llama"].build(small=True, device=DEVICE, dropout=False)
    backend = Backend()
    compiled = torch.compile(model, backend=backend)
    for length, form in [(32, "causal"), (20, "masked")]:
        batch["position_ids"] = (torch.arange(32, device=DEVICE) % length).repeat(4, 1)
        torch.testing.assert_close(compiled(**batch).logits, model(**batch).logits, atol=1e-4, rtol=1e-3)
        assert set(backend.forms) == {form}


def test_eager_random_keeps_the_users_mask_and_drops_the_one_that_transformers_makes_for_tracing() -> None:
    backend = Backend(eager_random=True)
    torch.compile(lambda q, k, v: sdpa(q, k, v, ~future(q, k), dropout_p=0.1), backend=backend)(*operands())
    assert backend.calls[0].args[3] is not None and "eager's numbers" in backend.refusals
    model, batch = ZOO["bert"].build(small=True, device=DEVICE)
    torch.compile(model, backend=(backend := Backend(eager_random=True)))(**batch)
    assert set(backend.forms) == {"plain"}
