import io

import pytest

import fusecut
from fusecut.pipelines import opt
from fusecut.pipelines.pipeline import PASSES, PIPELINE
from tests.support import noise

SINE = """func.func @forward(%x: !torch.vtensor<[8],f32>) -> !torch.vtensor<[8],f32> {
  %a = torch.aten.sin %x : !torch.vtensor<[8],f32> -> !torch.vtensor<[8],f32>
  return %a : !torch.vtensor<[8],f32>
}"""


def test_resumes_from_every_dump(device, tmp_path, monkeypatch, capsys):
    def block(x, weight):
        return (x @ weight).relu().softmax(-1) * x.new_empty(16).uniform_()

    monkeypatch.setenv("FUSECUT_DUMP", str(tmp_path))
    fusecut.compile(block, dynamic=True)(noise(device, 24, 8, grad=True), noise(device, 8, 16, grad=True))
    dumps = sorted(tmp_path.glob("*graph*/*.mlir"))
    assert len(dumps) == len(PIPELINE) + 1
    results = set()
    for dump in dumps:
        assert opt.main([str(dump), "--resume"]) == 0
        results.add(capsys.readouterr().out)
    assert len(results) == 1 and "fusecut.group" in results.pop()


def test_reads_standard_input_and_writes_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(SINE))
    assert opt.main(["--fuse", "-o", str(tmp_path / "out.mlir")]) == 0
    assert "fusecut.group" in (tmp_path / "out.mlir").read_text()


def test_prints_memory(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(SINE))
    assert opt.main(["--pipeline", "--print-memory"]) == 0
    assert capsys.readouterr().out.endswith("peak: 32 bytes\n")


def test_reports_bad_ir_with_its_line(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(SINE.replace("return %a", "return %b")))
    assert opt.main([]) == 1
    assert capsys.readouterr().err == "<stdin>:3: error: use of undeclared SSA value name\n"


def test_help_lists_every_pass(capsys):
    with pytest.raises(SystemExit, match="0"):
        opt.main(["--help"])
    text = capsys.readouterr().out
    assert all(f"--{name}" in text for name in PASSES)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["missing.mlir"], "cannot read missing.mlir"),
        (["--memory-budget", "much"], "'much' is not a size"),
        (["--resume"], "needs a file that FUSECUT_DUMP wrote"),
        (["--fuse", "--pipeline"], "only one of them"),
    ],
)
def test_usage_errors(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        opt.main(argv)
    assert message in capsys.readouterr().err
