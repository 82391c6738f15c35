"""Run with `lit lit_tests`, or through pytest. The tools run in the interpreter that runs lit."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

import lit.formats

config = globals()["config"]
config.name = "fusecut"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = os.path.join(tempfile.gettempdir(), f"fusecut-lit-{os.getuid()}")

if "PYTHONPATH" in os.environ:
    paths = os.environ["PYTHONPATH"].split(os.pathsep)
    config.environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))

python = shlex.quote(sys.executable)
config.substitutions += [
    ("%opt", f"{python} -m fusecut.pipelines.opt"),
    ("%filecheck", f"{python} -m filecheck"),
]
