"""The benchmarks measure the right things. Nothing here depends on a time."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from bipcl.data.graph import cooccurrence_graph
from bipcl.models import layout
from bipcl.models.bipcl.reference import PlainBipcl
from bipcl.tools.bench import cases, steps
from bipcl.tools.bench.logs import Size, generate_log, generate_split
from bipcl.tools.bench.measure import extra_bytes
from bipcl.tools.bench.ops import bench_op, make_call
from bipcl.tools.bench.rivals import StaticPlainBipcl
from bipcl.tools.bench.tables import op_cells, step_cells
from bipcl.training.capture import CaptureCheck
from bipcl.training.step import Step
from bipcl_kernels import CsrGraph
from tests.recommender.test_bipcl_model import CAUSAL, SPLIT, assert_trains_like_the_paper, make_model

CPU = torch.device("cpu")


@pytest.mark.parametrize("op", cases.CASES)
def test_rivals_compute_what_the_op_does(op):
    for row in bench_op(op, cases.CASES[op][1][0], CPU, torch.float32, seconds=0.01, compiled=False):
        assert row["absent"] == {} and len(row["ms"]) > 1
        assert op_cells(row)["speed-up"].endswith("×")


@pytest.mark.parametrize("rival", ["CSR, kept transpose", "CSR, chosen rows"])
def test_the_careful_rivals_of_propagate_have_its_gradient_and_transpose_the_graph_once(rival, monkeypatch):
    case = cases.make_case("propagate", {"nodes": 50, "degree": 4, "d": 8, "hops": 3, "rows": 20}, CPU, torch.float32)
    transposed, transpose = [], CsrGraph.transposed.func
    monkeypatch.setattr(CsrGraph.transposed, "func", lambda graph: transposed.append(graph.shape) or transpose(graph))
    for _ in range(2):
        torch.testing.assert_close(make_call(case, rival, True)(), make_call(case, "torch CSR", True)())
    assert transposed.count((50, 50)) == 1


def test_every_contender_of_attention_drops_out():
    size = {"batch": 4, "lengths": "uniform", "longest": 9, "heads": 2, "e": 16, "causal": True, "dropout": 0.2}
    case = cases.make_case("ragged_attention", size, CPU, torch.float32)
    assert case.random
    for contender in ("bipcl", "eager", "padded"):
        call = make_call(case, contender, backward=False)
        assert not torch.equal(call()[0], call()[0])


def test_extra_memory_counts_temporaries_but_not_results():
    assert extra_bytes(lambda: [torch.ones(1000, 250)[:100].clone()], CPU) == 1_000_000


def test_generated_log_has_the_size_the_skew_and_structure():
    events = generate_log(Size(users=10_000, items=20_000, events=480_000))
    counts = np.sort(np.bincount(events.sequences.items))[::-1]
    assert counts.sum() == 480_000 and events.sequences.lengths.min() >= 5
    assert counts[:2000].sum() / counts.sum() == pytest.approx(0.52, abs=0.03)
    shuffled = type(events.sequences)(
        np.random.default_rng(0).permutation(events.sequences.items), events.sequences.offsets
    )
    assert cooccurrence_graph(events.sequences, 20_000, 2).nnz < 0.9 * cooccurrence_graph(shuffled, 20_000, 2).nnz


@pytest.mark.parametrize(("model", "preset"), [("bipcl", "default"), ("bipcl", "paper"), ("dsie", "paper")])
def test_step_benchmark(monkeypatch, model, preset):
    monkeypatch.setattr(steps, "_warmed", lambda step, least: step)
    monkeypatch.setattr(steps.MODELS[model], "preset", lambda name, n_items: {"batch_size": 8, "dim": 16})
    row = steps.bench_step(model, preset, "tiny", generate_split(Size(100, 60, 900)), CPU, seconds=0.01)
    assert row["step_ms"].keys() == {"bipcl", "bipcl float32", "plain"}
    assert step_cells(row)["against the strongest"] == "not raced"
    row["step_ms"] = {"bipcl": 2, "bipcl float32": 1, "plain": 20, "plain captured": 9, "plain compiled": 7}
    assert (step_cells(row)["against the strongest"], step_cells(row)["against eager"]) == ("3.5×", "10.0×")


@pytest.mark.parametrize("settings", [{}, CAUSAL], ids=["paper", "causal"])
def test_the_rival_that_can_be_captured_is_the_plain_model_and_reads_nothing(settings, monkeypatch):
    monkeypatch.setattr(layout, "needs_static_shapes", lambda x: True)
    plain, static = make_model(PlainBipcl, **settings), make_model(StaticPlainBipcl, **settings)
    assert_trains_like_the_paper(static, plain.double(), 1e-4)
    step = Step(static, SPLIT.train)
    with CaptureCheck(CPU) as check:
        static.loss(step.sampler(), torch.float32).backward()
    assert check.obstacle is None


def test_the_command_starts_where_there_is_no_resource_module():
    program = "import sys, psutil, torch; sys.modules['resource'] = None; import bipcl.tools.bench.suite"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_gpu_script_fits_ten_minutes():
    script = (Path(__file__).parents[2] / "bench/gpu.sh").read_text()
    assert 300 < sum(map(int, re.findall(r"^ +(?:part|warm_up) (\d+)", script, re.MULTILINE))) <= 590
