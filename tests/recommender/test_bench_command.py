"""`bipcl bench`, as a user calls it. Every contender runs, and the times are made up."""

import inspect
import json
import subprocess
import sys

import psutil
import pytest

from bipcl.cli import main
from bipcl.tools.bench import cases, logs, ops, sizes, suite, terminal
from bipcl.training import memory

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit on memory")


@pytest.fixture(autouse=True)
def made_up_times(monkeypatch):
    monkeypatch.setattr(ops, "race", lambda calls, *_: {name: 2.0 * place for place, name in enumerate(calls, 1)})
    monkeypatch.setattr(ops, "floor_ms", lambda *_: 0.5)
    monkeypatch.setattr(suite, "peak_flops", lambda *_: 1e11)
    monkeypatch.setattr(suite, "peak_bandwidth", lambda *_: 1e10)


def bench(words):
    return main(["bench", *words.split(), "--device", "cpu"])


def test_own_sizes_give_one_aligned_table_and_a_file(tmp_path, capsys):
    assert bench(f"info_nce --size n=8,16 --dtype bfloat16 --out {tmp_path / 'out.json'}") == 0
    output = capsys.readouterr()
    _, table, notes = output.out.split("\n\n")
    titles, *lines = table.splitlines()
    assert len(lines) == 4 and {len(line) for line in lines} == {len(titles)}
    assert lines[3].split()[:10] == [
        "info_nce",
        "n=16",
        "d=128",
        "bfloat16",
        "fwd+bwd",
        "2",
        "eager",
        "4",
        "2.00×",
        "25%",
    ]
    assert "torch.compile was not among the rivals. Add --compile" in notes and "Measuring" in output.err
    results = json.loads((tmp_path / "out.json").read_text())
    assert list(results) == ["hardware", "python", "versions", "peak_gflops", "peak_gb_per_second", "rows"]
    assert [row["size"] for row in results["rows"][::2]] == [{"n": 8, "d": 128}, {"n": 16, "d": 128}]


def test_without_sizes_the_smaller_published_ones_are_measured(tmp_path):
    assert bench(f"perturb --out {tmp_path / 'out.json'}") == 0
    results = json.loads((tmp_path / "out.json").read_text())
    assert "torch" in results["versions"]
    assert {(row["op"], row["size"]["n"]) for row in results["rows"]} == {("perturb", 1001)}


def test_compile_adds_the_rival_and_drops_the_advice(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(cases.torch, "compile", lambda formula, dynamic: formula)
    assert bench(f"perturb --size n=8 --compile --out {tmp_path / 'out.json'}") == 0
    assert all("compiled" in row["ms"] for row in json.loads((tmp_path / "out.json").read_text())["rows"])
    assert "--compile" not in capsys.readouterr().out


@pytest.mark.parametrize("op", cases.CASES)
@pytest.mark.parametrize("count", [1, 5])
def test_every_size_of_every_op_can_be_set(op, count, capsys):
    names = sizes.SIZE_NAMES[op]
    assert names.keys() == inspect.signature(cases.CASES[op][0]).parameters.keys() - {"randn"}
    words = " ".join(f"{name}={count}" for name in names.keys() - {"graph", "lengths", "causal", "dropout"})
    assert bench(f"{op} --size {words} --dtype float32") == 0
    output = capsys.readouterr().out
    assert "none ran" not in output
    assert max(map(len, output.splitlines()[1:])) <= terminal.WIDTH


def test_sizes_that_are_not_counts():
    assert tuple(logs.PAPER_SIZES) == sizes.LOGS
    assert sizes.own_sizes("propagate", ["graph=yelp"]) == [{"d": 64, "graph": "yelp"}]
    (size,) = sizes.own_sizes("ragged_attention", ["causal=False", "dropout=.1", "lengths=beauty"])
    assert (size["causal"], size["dropout"], size["lengths"]) == (False, 0.1, "beauty")


@pytest.mark.parametrize(
    ("words", "problem", "names"),
    [
        ("info_nce --size batch=8", "Unknown size 'batch'", "n=4096 (pairs), d=128"),
        ("info_nce --size 8", "takes NAME=VALUE", "n=4096 (pairs), d=128"),
        ("info_nce --size n=0", "whole number", "n=4096 (pairs), d=128"),
        ("info_nce --size n=8,", "whole number", "n=4096 (pairs), d=128"),
        ("info_nce --size n=8 n=9", "given twice", "n=4096 (pairs), d=128"),
        ("info_nce perturb --size groups=2", "Unknown size 'groups'", "sizes of perturb"),
        ("add_layer_norm --size dropout=1", "to below 1", "dropout=0.2"),
        ("ragged_attention --size causal=maybe", "true, false", "longest=100"),
        ("propagate --size graph=beauty nodes=5", "either graph", "degree=20"),
        ("propagate --size nodes=5", "cannot have degree 20", "degree=20"),
        ("--size n=8", "Name an op", "info_nce --size"),
        ("step --dtype float32", "are for ops", "--data"),
        ("perturb --out missing/out.json", "folder that exists", "missing"),
    ],
)
def test_a_wrong_request_is_refused_before_any_work(words, problem, names, capsys):
    assert bench(words) == 2
    output = capsys.readouterr()
    assert problem in output.err and names in output.err
    assert not output.out and "Measuring" not in output.err


def test_the_rows_so_far_are_shown_after_ctrl_c(monkeypatch, capsys):
    def interrupted(op, size, *others):
        if size["n"] == 16:
            raise KeyboardInterrupt
        return cases.make_case(op, size, *others)

    monkeypatch.setattr(ops, "make_case", interrupted)
    assert bench("perturb --size n=8,16 --dtype float32") == 130
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("perturb")] == [
        "n=8"
    ] * 2


@on_linux
def test_inputs_that_do_not_fit_are_refused_and_the_other_sizes_measured(monkeypatch, capsys):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**29)
    limit = psutil.Process().rlimit(psutil.RLIMIT_DATA)
    assert bench("perturb --size n=4000000,8 --dtype float32") == 2
    output = capsys.readouterr()
    assert "perturb n=4000000 d=64 in float32 needs more than the 0.4 GiB" in output.err and "n=8 d=64" in output.out
    assert psutil.Process().rlimit(psutil.RLIMIT_DATA) == limit


@pytest.mark.parametrize(
    "words", ["info_nce --size n=8192 d=4", pytest.param("indexed_scores --size n=1024 m=512 d=512", marks=on_linux)]
)
def test_a_rival_that_does_not_fit_is_absent(words, monkeypatch, capsys):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**29)
    assert bench(f"{words} --dtype float32") == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "none ran" in output and "'eager' is absent" in output and "does not fit in memory" in output


def test_help_lists_the_sizes_without_importing_torch():
    program = "import sys; sys.modules['torch'] = None; from bipcl.cli import main; main(['bench', '--help'])"
    output = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    for op in cases.CASES:
        assert f"{op} {sizes.describe_sizes(op)}" in " ".join(output.split())
