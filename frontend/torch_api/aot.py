"""Private names of AOTAutograd's. The rest of the frontend takes them from here."""

from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import (
    GradAOTOutput,
    InputMutationAOTOutput,
    PlainAOTInput,
    PlainAOTOutput,
    SyntheticBaseAOTInput,
    TangentAOTInput,
    ViewBaseAOTInput,
)
from torch._functorch._aot_autograd.runtime_wrappers import CachedAutogradLazyBackwardCompileInfo
from torch._functorch.aot_autograd import aot_module_simplified
from torch._higher_order_ops import auto_functionalize, triton_kernel_wrap
