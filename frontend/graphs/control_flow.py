"""Finds the regions, branches and loops in Dynamo's graph, and inlines regions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from fusecut.frontend.graphs.dynamo_graph import example, with_bodies
from fusecut.frontend.torch_api.patches import HOPS

CONTROL_FLOW = (HOPS.invoke_subgraph, HOPS.cond, HOPS.while_loop)


def _run_region(region: fx.GraphModule, identifier: str, *operands: Any) -> Any:
    return fx.Interpreter(region).run(*operands)


def inline_regions(gm: fx.GraphModule, which: Callable[[fx.GraphModule], bool] = lambda region: True) -> None:
    """Lets autograd see each region's ops. Run uncompiled, `invoke_subgraph` would draw again in backward."""
    for module in with_bodies(gm):
        calls = module.graph.find_nodes(op="call_function", target=HOPS.invoke_subgraph)
        if calls := [call for call in calls if which(module.get_submodule(call.args[0].target))]:
            for call in calls:
                with module.graph.inserting_before(call):
                    call.replace_all_uses_with(module.graph.call_function(_run_region, call.args))
                module.graph.erase_node(call)
            module.recompile()


def has_separate_results(region: fx.GraphModule) -> bool:
    """Whether an input may reach only unused results. From a region it would get zeros, where eager gives None."""
    reaching: dict[fx.Node, frozenset[fx.Node]] = {}
    for node in region.graph.nodes:
        if not isinstance(value := example(node), Tensor) or value.requires_grad:
            own = [node] if node.op == "placeholder" and isinstance(value, Tensor) else []
            reaching[node] = frozenset(own).union(*(reaching.get(each, ()) for each in node.all_input_nodes))
    return len({reaching.get(each) for each in region.graph.output_node().all_input_nodes} - {None, frozenset()}) > 1


def has_control_flow(gm: fx.GraphModule) -> bool:
    graphs = (module.graph for module in with_bodies(gm))
    return any(graph.find_nodes(op="call_function", target=op) for graph in graphs for op in CONTROL_FLOW)
