"""The gradient of a gather along short rows is summed in shared memory."""

import pytest
import torch
import transformers as T

import fusecut
from tests.support import assert_same_call, check, noise, observing

KERNEL = "fusecut_row_scatter"


def gathered(table, index):
    return table.gather(-1, index.expand(*table.shape[:-1], -1))


def arguments(device, shape=(3, 21, 12), columns=21, dtype=torch.float16):
    def make():
        index = torch.randint(shape[-1], (shape[-2], columns), device=device)
        return noise(device, *shape).to(dtype).requires_grad_(), index

    return make


CASES = {
    "halves": (gathered, {}),
    "transposed": (lambda table, index: gathered(table, index).mT.contiguous().sin(), {}),
    "float32 in odd rows": (gathered, {"shape": (2, 2, 5, 7), "dtype": torch.float32}),
    "long rows": (gathered, {"shape": (11, 1030), "columns": 700}),
}
NEAR_MISSES = {
    "few of each row": (gathered, {"columns": 1}),
    "float64": (gathered, {"dtype": torch.float64}),
    "down the columns": (lambda table, index: table.gather(1, index[:, :12].expand(3, -1, -1)), {}),
    "some rows": (lambda table, index: table.gather(2, index[:4].expand(3, -1, -1)), {}),
    "no gather checks it": (
        lambda x, index: torch.zeros_like(x).scatter_add(-1, index[:, :12].expand(3, -1, -1), x),
        {},
    ),
}


@pytest.mark.parametrize("name", CASES | NEAR_MISSES)
def test_cases(name, thread_blocks):
    fn, settings = (CASES | NEAR_MISSES)[name]
    observed = check(fn, arguments(thread_blocks, **settings), tolerance=1e-2, kernels=name in CASES)
    assert (KERNEL in observed.launches) == (name in CASES)


def test_other_sizes_compile_nothing(thread_blocks):
    compiled = fusecut.compile(gathered)

    def make(rows):
        table, index = arguments(thread_blocks, (3, rows, 12), rows)()
        for tensor, dim in (table, 1), (index, 0), (index, 1):
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return table, index

    with observing() as observed:
        for rows in (21, 16, 35):
            assert_same_call(compiled, gathered, lambda rows=rows: make(rows), atol=1e-2, rtol=1e-2)
    assert observed.launches.count(KERNEL) == 3 and len(observed.record.graphs) == 1


@pytest.mark.slow
def test_deberta(thread_blocks):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    relative = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
    model = T.DebertaV2Model(T.DebertaV2Config(**sizes, **relative, vocab_size=50)).to(thread_blocks).eval()
    ids, found = torch.randint(50, (2, 20), device=thread_blocks), []
    with observing() as observed:
        for fn in (fusecut.compile(model), model):
            found.append(torch.autograd.grad(fn(ids)[0].sin().sum(), list(model.parameters())))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)
    assert observed.launches.count(KERNEL) == 2
