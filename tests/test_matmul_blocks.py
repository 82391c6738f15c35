import torch
import torch.nn.functional as F

from fusecut.pipelines.analysis import peak_memory
from sweeps.forcing import every_rewrite
from tests.support import check, noise


def test_a_padded_matmul_that_is_only_returned_never_exists_twice(tune):
    tune(padded_block_bytes=1 << 20)
    args = noise("cpu", 1100, 64, dtype=torch.bfloat16) / 8, noise("cpu", 2051, 64, dtype=torch.bfloat16)
    with every_rewrite():
        observed = check(F.linear, lambda: args, kernels=False, tolerance=2**-7)  # one rounding of bfloat16
    assert observed.ops()["aten.mm.default"] == 5 and not observed.copies
    assert peak_memory.footprint(observed.record.graphs[0].module).peak < 1.3 * 1100 * 2051 * 2 + 2112 * 64 * 2
