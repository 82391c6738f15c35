"""Step time, peak memory and first-step time of whole models: bf16 autocast on a GPU, float32 on a CPU.

A training step is forward and backward. First steps start from empty caches and share the machine with the other
workers of their wave; use --jobs 1 to time them alone.
"""

import sys
from argparse import Namespace

from benchmarks import harness
from benchmarks.contenders import Contender
from benchmarks.inference import INFERENCE
from benchmarks.report import COSTS, print_table
from benchmarks.training import add_step_arguments, prepare_training
from benchmarks.worker import Measure
from benchmarks.zoo import ZOO


def prepare(case: str, contender: Contender, args: Namespace) -> Measure:
    if case in INFERENCE:
        return INFERENCE[case](contender, args)
    model, batch = ZOO[case].build(small=args.small, device=args.device, dropout=args.dropout)
    return prepare_training(model, contender.compile(model), batch, args)


def main() -> int:
    parser = harness.argument_parser(__doc__, [*ZOO, *INFERENCE], "eager,inductor,inductor-graphs,fusecut")
    add_step_arguments(parser)
    results = harness.run("models", prepare, parser.parse_args())
    print_table("Forward and backward", [result for result in results if result["case"] in ZOO], "step_ms", COSTS)
    print_table("Inference", [result for result in results if result["case"] in INFERENCE], "step_ms", COSTS)
    return harness.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
