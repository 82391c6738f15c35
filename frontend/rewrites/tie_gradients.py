"""tie-gradients: makes the traced backward show which tangents cause each step of it to run.

    def backward(ctx, g, h):                ->      g, h = tied(g, [g, h]), tied(h, [g, h])
        return g * 2, ones                          return tied(g * 2, [g, h]), tied(ones, [g, h])

Autograd runs a node if any of its results has a gradient. For PyTorch's own nodes that follows from the flow of data.
A custom `Function` gets zeros for its other results and may return anything, so hooks tie all that it takes and gives
together while backward is traced. The importer turns each tie into a view that lists its tangents.
"""

from __future__ import annotations

from torch import fx

from fusecut.frontend.graphs.dynamo_graph import example
from fusecut.frontend.rewrites.context import Context
from fusecut.frontend.rewrites.ties import tie_gradients


def run(gm: fx.GraphModule, context: Context) -> None:
    output = gm.graph.output_node()
    # An input that the graph has written has a history, and gets a tangent too.
    candidates = [*output.all_input_nodes, *gm.graph.find_nodes(op="placeholder")]
    roots = [node for node in candidates if getattr(example(node), "grad_fn", None) is not None]
    if len(roots) > 1:
        with gm.graph.inserting_before(output):
            gm.graph.call_function(tie_gradients, tuple(roots))
