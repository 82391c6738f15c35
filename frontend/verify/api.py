"""`fusecut.verify`."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fusecut.frontend import record
from fusecut.frontend.backend import compile_graph
from fusecut.frontend.layers.calls import LAYERS
from fusecut.frontend.rewrites import pipeline as rewrites
from fusecut.frontend.trial import dynamo, snapshot
from fusecut.frontend.verify import references
from fusecut.frontend.verify.comparison import Difference, Reference, are_the_same_call, check_that_it_repeats
from fusecut.frontend.verify.observation import ERROR, GRADIENT, OUTPUT, WRITE, Call, Observation, Scenario
from fusecut.frontend.verify.report import Verification
from fusecut.pipelines import pipeline as passes
from fusecut.pipelines.options import Options
from fusecut.runtime import trace

_TRAINING, _EVERYTHING = Scenario(0, is_partial=True), Scenario(1, is_partial=False)
_CUDA_GRAPHS = "cuda-graphs"


def verify(fn_or_module: Any, /, *args: Any, **kwargs: Any) -> Verification:
    """Compares the outputs, gradients and writes of a compiled call with eager's, and leaves all state as it was.

    To check other options, pass what `fusecut.compile` returned for them.
    """
    if not callable(fn_or_module):
        raise TypeError(f"fusecut.verify takes a function or a module, not {type(fn_or_module).__name__}")
    fn, given, dynamic = dynamo.unwrapped(fn_or_module)
    options = replace(Options.of(**given), eager_random=True)
    with _repeatable(fn, list(args), kwargs) as call:
        check = _Check(fn, call, dynamic)
        found = check.trial(options)
        return Verification(
            getattr(fn, "__qualname__", type(fn).__name__),
            found.differences,
            check.cause(options, found) if found.differences else None,
            check.compared(),
            found.calls,
            check.used_float64,
            found.replayed,
            len(found.record.graphs),
            found.record.reasons,
        )


@contextmanager
def _repeatable(fn: Any, args: list[Any], kwargs: dict[str, Any]) -> Iterator[Call]:
    """Lazy modules get their weights first, so that all runs have the same."""
    with ExitStack() as stack:
        state = stack.enter_context(snapshot.restoring(fn, args, kwargs))
        if any(torch.nn.parameter.is_lazy(each.tensor) for each in state.named()):
            state.start_run()
            with torch.compiler.set_stance("force_eager"):
                fn(*args, **kwargs)
            state = stack.enter_context(snapshot.restoring(fn, args, kwargs))
        yield Call(args, kwargs, state)


@dataclass
class _Trial:
    record: record.Record
    differences: list[Difference] = field(default_factory=list)
    calls: int = 0
    replayed: bool = False


class _Check:
    def __init__(self, fn: Any, call: Call, dynamic: bool | None) -> None:
        self.fn, self.call, self.dynamic = fn, call, dynamic
        self.reference = cache(self._reference)
        self.used_float64 = False

    def _reference(self, scenario: Scenario) -> Reference:
        call, epsilon = self.call, references.coarsest_epsilon(self.call.state)
        with torch.compiler.set_stance("force_eager"):
            eager = call.observe(self.fn, scenario)
            if scenario is _TRAINING:
                check_that_it_repeats(eager, call.observe(self.fn, scenario))
            return Reference(eager, self._pairs(eager, scenario, epsilon), epsilon)

    def _pairs(
        self, eager: Observation, scenario: Scenario, epsilon: float
    ) -> Iterator[tuple[Observation, Observation]]:
        """Runs that differ only by rounding, one pair at a time since each holds all gradients."""
        call = self.call
        # Either may be more than the function can take: it may check its input, or call an op without float64.
        with suppress(Exception):
            for seed in range(references.NUDGES):
                yield eager, call.observe(self.fn, scenario, partial(references.nudge, call.state, epsilon, seed))
        with suppress(Exception):
            exact = references.in_float64(self.fn)
            plain = call.observe(references.drawing_alike(self.fn), scenario) if eager.is_random else eager
            pair = plain, call.observe(references.drawing_alike(exact) if eager.is_random else exact, scenario)
            if are_the_same_call(*pair):
                self.used_float64 = True
                yield pair

    def compared(self) -> dict[str, int]:
        seen = self.reference(_TRAINING).eager.seen
        unwritten = {id(each.before) for each in self.call.state.named()}
        counts = Counter(
            k for (k, _), (value, _) in seen.items() if isinstance(value, Tensor) and id(value) not in unwritten
        )
        return {kind: counts[kind] for kind in (OUTPUT, GRADIENT, WRITE)}

    def trial(self, options: Options) -> _Trial:
        """Stops at the first call that differs. fusecut runs before eager, as it finds tensors for the snapshot."""

        def compiler(gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
            self.call.state.keep_inputs(gm, example_inputs)
            return compile_graph(gm, example_inputs, options)

        replays = trace.replays
        with record.recording() as recorded, dynamo.compiled_afresh(self.fn, compiler, self.dynamic) as compiled:
            trial = _Trial(recorded)
            while not trial.differences and (scenario := self._next(trial, options)):
                trial.calls += 1
                trial.differences = self._differences(compiled, scenario, trial.calls)
        trial.replayed = trace.replays > replays
        return trial

    def _next(self, trial: _Trial, options: Options) -> Scenario | None:
        may_replay = options.cuda_graphs and any(
            each.programs["forward"].gpu is not None for each in trial.record.graphs
        )
        # One call compiles, some are timed, one is captured, and one more replays.
        last = trial.record.graphs[0].module.tuning.timed_calls + 3 if may_replay else 1
        return _TRAINING if trial.calls < last else _EVERYTHING if trial.calls == last else None

    def _differences(self, compiled: Any, scenario: Scenario, number: int) -> list[Difference]:
        try:
            ours = self.call.observe(compiled, scenario)
        except Exception as error:
            self.reference(scenario)  # if eager raises too, the call is at fault, and its error is the one to see
            detail = f"it raises {type(error).__name__}: {str(error).strip()[:300]}"
            return [Difference(ERROR, "fusecut", number, detail)]
        return list(self.reference(scenario).differences(ours, number))

    def cause(self, options: Options, found: _Trial) -> str | None:
        """Halves the list of optional steps, so that a model is compiled a few times and not once for each."""
        if found.replayed and not self.trial(replace(options, cuda_graphs=False)).differences:
            return _CUDA_GRAPHS
        steps = (*rewrites.OPTIONAL, LAYERS, *passes.OPTIONAL)

        @cache
        def cures(without: tuple[str, ...]) -> bool:
            return not self.trial(replace(options, without=without)).differences

        if not cures(steps):
            return None
        # With a count of 0 the difference has not come again.
        count = bisect_left(range(len(steps)), True, key=lambda number: cures(steps[:number]))
        return steps[count - 1] if count and cures((steps[count - 1],)) else None
