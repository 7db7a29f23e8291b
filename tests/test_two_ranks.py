"""Two gloo processes on loopback, started by torchrun, which runs this file."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest
import torch

import bipcl_kernels as bk
from bipcl import Recommender, distributed
from bipcl.cli import main
from bipcl.data.sources import load_split
from bipcl.models import MODELS
from bipcl.models.base import Batch, Histories, Windows
from bipcl.training.step import Step
from tests.support.logs import TINY, as_events, ring_walks, write_split_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def torchrun(*arguments, restarts=0):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--max-restarts={restarts}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [*launcher, *loopback, *map(str, arguments)], env=environment, capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0, result.stderr
    assert "FutureWarning" not in result.stderr and "deprecated" not in result.stderr
    return result.stdout


def test_two_ranks_have_the_gradients_of_one_process():
    assert torchrun("-m", "tests.test_two_ranks", "gradients").count("checked") == 2


def test_training_resumes_after_a_rank_dies(tmp_path):
    data = write_split_folder(tmp_path / "data", ring_walks())
    forty_steps = {"validate_every": 10, "patience": 4, "max_steps": 40}
    settings = [f"{name}={value}" for name, value in (TINY | forty_steps).items()]
    train = ["train", data, "--resume", "--set", *settings, "--out"]
    assert torchrun("-m", "bipcl", *train, tmp_path / "whole").count("Saved in") == 1
    assert "dying" in torchrun("-m", "tests.test_two_ranks", *train, tmp_path / "broken", restarts=1)
    whole, broken = (Recommender.load(tmp_path / name, device="cpu") for name in ("whole", "broken"))
    torch.testing.assert_close(*(run.fitted.scorer.model.state_dict() for run in (whole, broken)), rtol=0, atol=0)
    alone = whole.evaluate(data)
    assert json.dumps(alone["baselines"]) == json.dumps(whole.metrics["baselines"])
    assert (
        alone["test"]["ndcg@20"] == pytest.approx(whole.metrics["test"]["ndcg@20"]) and alone["test"]["recall@20"] > 0.9
    )


def test_two_ranks_write_the_lists_of_one_process(tmp_path):
    model = Recommender(**TINY, max_steps=5, device="cpu").fit(as_events(ring_walks(61)), out=tmp_path, progress=False)
    torchrun("-m", "bipcl", "recommend", tmp_path, "--all-users", "--out", tmp_path / "lists.parquet")
    expected = model.recommend(model.events.user_ids)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "lists.parquet"), expected, rtol=1e-4)


def die_once_at_step_25():
    steps, call = iter(range(1, 10**9)), Step.__call__

    def step(self):
        if next(steps) == 25 and distributed.rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            print("dying", file=sys.__stdout__, flush=True)
            os.kill(os.getpid(), 9)
        return call(self)

    Step.__call__ = step


def check_info_nce():
    torch.manual_seed(0)
    a, b, extra = torch.randn(3, 12, 8).double()
    masks, temperature = {"ids": torch.randint(9, (12,)), "valid": torch.arange(12) > 2}, torch.tensor(0.3).double()
    options = {"symmetric": True, "negatives": extra, "negative_ids": torch.arange(12)}
    leaves = [x.requires_grad_() for x in (a, b, extra, temperature)]
    whole = bk.info_nce(a, b, temperature, **options, **masks)
    expected = [whole, *torch.autograd.grad(whole, leaves)]
    for loss_of in (bk.info_nce, torch.compile(bk.info_nce, fullgraph=True, backend="aot_eager")):
        own_masks = {name: distributed.own_rows(x) for name, x in masks.items()}
        own = loss_of(
            distributed.own_rows(a), distributed.own_rows(b), temperature, **options, **own_masks, gather=True
        )
        torch.testing.assert_close([distributed.mean(x) for x in (own, *torch.autograd.grad(own, leaves))], expected)
    with pytest.raises(ValueError, match=r"same number of rows, got \[3, 4\]"):
        bk.info_nce(a[: 3 + distributed.rank], b[: 3 + distributed.rank], gather=True)


def check_model(name, settings):
    train = load_split(as_events(ring_walks(60, 30))).train

    def new_step():
        torch.manual_seed(0)
        model = MODELS[name](30, MODELS[name].settings_type(dim=16, batch_size=32, dropout=0.0, **settings)).double()
        model.prepare(train)
        return Step(model, train)

    def gradients(step, batch, draw):
        loss = step.model.loss
        step.model.loss, step.sampler, step.dtype = lambda *given: loss(*given, draw), lambda: batch, torch.float64
        return [distributed.mean(step()), *(weight.grad for weight in step.model.parameters())]

    with pytest.MonkeyPatch.context() as alone:
        alone.setattr(distributed, "world_size", 1)
        batch = (step := new_step()).sampler()
        draw = torch.randn(2, 30, 16).double()
        if name == "dsie":
            draw = (torch.rand(batch.histories.present.shape) + ~batch.histories.present).argsort(1)
        expected = gradients(step, batch, draw)
    own = distributed.own_rows
    if isinstance(batch, Windows):  # A process's half is two whole rows.
        offsets = (batch.offsets - 16 * distributed.rank).clamp(0, 16).unique()
        shard = Windows(own(batch.items), offsets, own(batch.targets), batch.negatives)
    else:
        shard = Batch(Histories(*map(own, batch.histories)), own(batch.targets), batch.negatives)
    step = new_step()
    torch.manual_seed(distributed.rank)
    first, second = distributed.all_gather(step.sampler())
    assert torch.equal(first.negatives, second.negatives) and not torch.equal(first.targets, second.targets)
    assert len(first.targets) == 16
    torch.testing.assert_close(
        gradients(step, shard, draw if name == "bipcl" else distributed.own_rows(draw)), expected
    )


if __name__ == "__main__" and sys.argv[1] == "gradients":
    with distributed.process_group("cpu"):
        check_info_nce()
        for name, settings in (
            ("bipcl", {}),
            ("bipcl", {"fusion": "none"}),
            ("bipcl", {"causal": True, "max_history": 8}),
            ("dsie", {}),
        ):
            check_model(name, settings)
    print("checked")
elif __name__ == "__main__":
    die_once_at_step_25()
    sys.exit(main())
