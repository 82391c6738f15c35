"""Step time and peak memory of the jobs that people run: bf16 autocast on a GPU, no autocast on a CPU.

Inductor gets the best of its two modes, no dense causal mask, and transformers' setting for `flex_attention`.
`convnext` needs timm, `unet` and `flux` diffusers, and `float8` torchao.
`generate` is transformers' own loop with a static cache, for each token.
Draw the results with `python -m benchmarks.models --plot`.
"""

import sys
from argparse import Namespace

from benchmarks import harness, workloads
from benchmarks.contenders import ATTENTION, INDUCTOR_MODES, Contender
from benchmarks.inference import prepare_generate
from benchmarks.report import COSTS, print_table
from benchmarks.training import add_step_arguments, prepare_steps
from benchmarks.worker import Measure
from benchmarks.workloads import ATTENTION_SETTINGS, JOBS, OTHER_JOBS


def prepare(case: str, contender: Contender, args: Namespace) -> Measure:
    if case == "generate":
        return prepare_generate(contender, args)
    job = workloads.build(case, args.small, args.device)
    return prepare_steps(
        job.model, job.compiled(contender.compile, ATTENTION.get(contender.name)), job.loss_of, args, job.batches
    )


def applies(case: str, contender: Contender) -> bool:
    return contender.name not in ATTENTION or case in ATTENTION_SETTINGS[ATTENTION[contender.name]]


def main() -> int:
    parser = harness.argument_parser(__doc__, [*JOBS, *OTHER_JOBS, "generate"], ",".join([*INDUCTOR_MODES, "fusecut"]))
    add_step_arguments(parser, has_dropout_flag=False)
    parser.set_defaults(jobs=min(harness.CORES, 5))  # each holds up to 14 GiB while it waits for its turn
    results = harness.run("jobs", prepare, parser.parse_args(), applies=applies)
    print_table("Jobs", [result for result in results if result["case"] in JOBS], "step_ms", COSTS)
    for case in (*OTHER_JOBS, "generate"):
        print_table(case, [result for result in results if result["case"] == case], "step_ms", COSTS)
    return harness.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
