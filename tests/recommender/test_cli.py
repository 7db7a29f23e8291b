import json
import subprocess
import sys

import pytest

from bipcl.cli import main
from tests.support.logs import TINY

SMALL = ["--max-steps", "20", "--set", *(f"{name}={value}" for name, value in TINY.items())]


def test_train_evaluate_recommend(folder, tmp_path, capsys):
    run = str(tmp_path / "run")
    assert main(["train", str(folder), "--out", run, "--preset", "paper", *SMALL]) == 0
    printed = capsys.readouterr()
    assert "most popular" in printed.out and "valid recall@20" in printed.err
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["steps"] == 20 and metrics["step_ms"] > 0 and metrics["train_seconds"] > 0

    assert main(["evaluate", run, str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["test"] == metrics["test"]
    assert main(["recommend", run, "--history", "i1, i2,unheard", "-k", "3"]) == 0
    printed = capsys.readouterr()
    assert len(printed.out.splitlines()) == 4 and "does not know 1" in printed.err


def test_demo_ends_with_titles(tmp_path, capsys):
    assert main(["train", "demo", "--out", str(tmp_path), *SMALL]) == 0
    assert "Mad Max: Fury Road (2015)" in capsys.readouterr().out.partition("Recommended next")[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "{data}", "--out", "{run}"], "--overwrite"),
        (["train", "nowhere", "--out", "{run}/new"], "nowhere"),
        (["train", "{data}", "--out", "{run}/model.json/x"], "model.json"),
        (["train", "{data}", "--out", "{run}/new", "--set", "seed=1"], "--seed"),
        (["recommend", "{data}", "--users", "u1"], "no saved model"),
    ],
)
def test_errors_are_one_line(folder, saved, capsys, arguments, message):
    assert main([argument.format(data=folder, run=saved) for argument in arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_help_does_not_wait_for_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bipcl", "--help"], capture_output=True, text=True
    )
    assert "recommend" in result.stdout and "torch" not in result.stderr
