import json

import pandas as pd
import pytest
import torch

from bipcl import Recommender
from bipcl.cli import main
from bipcl.tools import sweep
from bipcl.tools.plots import spread_of
from tests.support.logs import TINY

SHORT = ["--max-steps", "5", "--device", "cpu", "--set", *(f"{name}={value}" for name, value in TINY.items())]


def run_sweep(folder, out, *arguments):
    assert main(["sweep", str(folder), "--out", str(out), *arguments, *SHORT]) == 0
    return pd.read_csv(out / "sweep.csv", index_col="variant")


def test_a_sweep_equals_single_runs_and_repeats_none(folder, tmp_path, monkeypatch):
    table = run_sweep(folder, tmp_path, "--vary", "links=0,8", "norm=pre", "--seeds", "2")
    runs = [Recommender(**TINY, max_steps=5, links=8, seed=seed, device="cpu", norm="pre") for seed in (0, 1)]
    expected = sum(run.fit(folder, progress=False).metrics["test"]["ndcg@20"] for run in runs) / 2
    without, row = table.loc["links=0 norm=pre"], table.loc["links=8 norm=pre"]
    assert row["test ndcg@20"] == pytest.approx(expected, abs=1e-4)
    assert row["valid gain@20"] == pytest.approx(row["valid recall@20"] - without["valid recall@20"], abs=1e-4)
    monkeypatch.delattr(sweep, "fit")
    assert (
        run_sweep(folder, tmp_path, "--vary", "links=8", "norm=pre", "--seeds", "2")["test ndcg@20"].item()
        == row["test ndcg@20"]
    )


def test_ablations_in_two_processes(folder, tmp_path, capsys):
    table = run_sweep(folder, tmp_path, "--ablations", "--jobs", "2", "--preset", "paper")
    assert len(table) == 9 and table.index[0] == "full" and "no pooling" in capsys.readouterr().out


@pytest.mark.parametrize(("vary", "message"), [("dim=16,x", "dim must be"), ("split=last,users", "cannot vary")])
def test_a_bad_value_is_refused_before_any_run(folder, tmp_path, capsys, vary, message):
    assert main(["sweep", str(folder), "--out", str(tmp_path), "--vary", vary]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_activity_groups_make_up_the_whole(saved, folder, capsys):
    test = json.loads((saved / "metrics.json").read_text())["test"]
    groups = test["by_activity"].values()
    assert len(groups) == 3 and sum(group["users"] for group in groups) == test["users"]
    assert sum(group["users"] * group["ndcg@20"] for group in groups) == pytest.approx(test["users"] * test["ndcg@20"])
    assert main(["evaluate", str(saved), str(folder), "--by-activity"]) == 0
    assert f"most popular  {next(iter(test['by_activity']))}" in capsys.readouterr().out


def test_spread_tells_a_cluster_from_a_sphere():
    sphere = torch.randn(500, 32)
    (even_angles, even), (close_angles, close) = spread_of(sphere), spread_of(sphere - 10)
    assert even < -3.5 and even_angles.std() > 1.5 and close > -0.1 and abs(close_angles).max() < 0.2


def test_pictures(saved, tmp_path, capsys):
    assert main(["plot", "intents", str(saved), "--out", str(tmp_path / "intents.png")]) == 0
    assert (tmp_path / "intents.png").read_bytes().startswith(b"\x89PNG")
    for user, learnt in (("u0", False), ("u100", True)):
        assert main(["plot", "user", str(saved), user, "--out", str(tmp_path / "user.svg")]) == 0
        assert ("learnt in training" in (tmp_path / "user.svg").read_text()) == learnt
    assert main(["plot", "user", str(saved), "nobody", "--out", str(tmp_path / "user.svg")]) == 2
    assert "Unknown users" in capsys.readouterr().err
