import io
import json
import subprocess
import sys

import pandas as pd
import pytest

from bipcl import Recommender
from bipcl.cli import main
from tests.support.logs import TINY, as_events, ring_walks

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
        (["train", "{data}", "--out", "{run}/new", "--set", "lerning_rate=1"], "Did you mean 'learning_rate'"),
        (["train", "{data}", "--out", "{run}/new", "--config", "{data}/train.txt"], "not valid TOML"),
        (["update", "{run}", "{data}", "--out", "{run}"], "--overwrite"),
        (["recommend", "{run}", "--all-users", "--out", "{run}/x.xlsx"], ".csv or .parquet"),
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


def test_from_a_shops_export_to_production(tmp_path, capsys, monkeypatch):
    def run(line, *more):
        assert main([*line.split(), *more]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    log = as_events(ring_walks()).to_frame().set_axis(["Kunde", "Artikel"], axis=1)
    pd.concat([log, pd.DataFrame({"Artikel": ["i1"]})]).to_csv("log.csv", sep=";", index=False)
    (tmp_path / "run.toml").write_text('seed = 3\ndim = 8\nsplit = "users"\n[read]\nuser = "Kunde"\nitem = "Artikel"')
    (tmp_path / "new.txt").write_text("u0 Z\nu1 Z\n")
    (tmp_path / "stock").write_text("Z\ni7\n")

    summary = json.loads(run("inspect log.csv --user Kunde --item 1 --json"))
    assert (summary["users"], summary["events"], summary["left_out"]) == (200, len(log), {"no user": 1})
    assert "no user: 1" in run("inspect log.csv --user Kunde --item Artikel")
    assert "graph walk" in run("train log.csv --config run.toml --out run", *SMALL)
    saved = json.loads((tmp_path / "run/model.json").read_text())
    assert (saved["seed"], saved["settings"]["dim"], saved["settings"]["split"]) == (3, TINY["dim"], "users")

    assert "before this update" in run("update run new.txt --out run --overwrite")
    assert not (tmp_path / "run/checkpoint").exists()
    run("recommend run --all-users --allow-file stock --block i7 --out all.parquet")
    assert set(pd.read_parquet("all.parquet").item_id) == {"Z"}
    assert len(run("recommend run --histories new.txt -k 2").splitlines()) == 5
    assert "similar_id" in run("similar run i1,i2")
    assert "typical_items" in run("explain run --user u3 --item i9")


def test_odd_ids_reach_no_terminal_raw(tmp_path, capsys, monkeypatch):
    odd = "\x1b[2J\u202e–\n"
    walks = {user: [item + odd for item in walk] for user, walk in ring_walks().items()} | {"u": ["a", "b"] * 3}
    Recommender(**TINY, max_steps=1).fit(as_events(walks), out=tmp_path, progress=False)
    console = io.TextIOWrapper(io.BytesIO(), "cp932")
    monkeypatch.setattr(sys, "stdout", console)
    for command, *arguments in (["recommend", "--history", "a\nb", "--block", "a\r\nb,"], ["explain", "--user", "u3"]):
        assert main([command, str(tmp_path), *arguments]) == 0
    console.seek(0)
    printed = console.read()
    assert r"\x1b[2J\u202e\u2013\n" in printed and "\x1b" not in printed and capsys.readouterr().err == ""
