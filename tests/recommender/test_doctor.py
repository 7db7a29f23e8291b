"""`bipcl doctor` passes here, and names whatever is wrong."""

import pytest

from bipcl.cli import main
from bipcl.tools import doctor
from bipcl_kernels import trial
from bipcl_kernels.perturb import fallback as perturb_fallback

ON_CPU = ["doctor", "--device", "cpu"]


def test_it_passes_here():
    assert main(["doctor"]) == 0


def test_it_finds_a_wrong_op_and_says_once_what_needs_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(perturb_fallback, "forward", lambda x, epsilon, noise: x + epsilon * noise.to(x.dtype))
    with pytest.raises(SystemExit, match="1"):
        main(ON_CPU)
    output = capsys.readouterr().out
    _, *lines = output.split("\n\n")[1].splitlines()
    assert [line.split()[0] for line in lines] == list(doctor.SIZES)
    assert [line.split()[0] for line in lines if "WRONG" in line] == ["perturb"]
    assert output.count("need a GPU") == 1 and output.endswith("Wrong or failed: perturb.\n")


def test_it_names_an_op_that_raises(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_error", lambda op, device, dtype: 1 / 0 if op == "clip" else 0.0)
    with pytest.raises(SystemExit, match="1"):
        main(ON_CPU)
    assert capsys.readouterr().out.count("clip: failed with ZeroDivisionError") == 1


def test_it_names_a_kernel_that_failed_its_trial(monkeypatch, capsys):
    def error(op, device, dtype):
        trial.failures[op, dtype] = "no C compiler" if op == "perturb" else None
        return 0.0

    monkeypatch.setattr(trial, "failures", {})
    monkeypatch.setattr(doctor, "_error", error)
    assert main(ON_CPU) == 0
    assert "perturb: the kernel failed its trial in float32: no C compiler." in capsys.readouterr().out
