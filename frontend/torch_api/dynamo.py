"""Private names of Dynamo's. The rest of the frontend takes them from here."""

from torch._dynamo import config, mark_dynamic, maybe_mark_dynamic, register_backend, trace_rules, utils
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.exc import (
    RestartAnalysis,
    TensorifyScalarRestartAnalysis,
    TorchDynamoException,
    Unsupported,
    UserError,
)
from torch._dynamo.source import is_from_global_source
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import CompileContext, TracingContext, compile_context, detect_fake_mode, tracing
from torch.fx._lazy_graph_module import _LazyGraphModule as LazyGraphModule
