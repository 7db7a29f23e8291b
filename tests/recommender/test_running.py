"""Interruptions, resuming, refitting, updating, and logs at the extremes."""

import contextlib
import os
import random
import subprocess
import sys
import time

import filelock
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bipcl import InputError, Interactions, Recommender, progress
from bipcl.training import memory
from bipcl.training.step import Step
from tests.support.logs import TINY, as_events, ring_walks

EVENTS = as_events(ring_walks())
SHORT = TINY | {"max_steps": 30, "validate_every": 10, "patience": 1000, "device": "cpu"}


def fit(data=EVENTS, settings=(), **options):
    return Recommender(**SHORT | dict(settings)).fit(data, progress=False, **options)


def assert_same_weights(first, second):
    torch.testing.assert_close(*(r.fitted.scorer.model.state_dict() for r in (first, second)), rtol=0, atol=0)


@contextlib.contextmanager
def at_step(number, action):
    calls, call = iter(range(1, 10**9)), Step.__call__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Step, "__call__", lambda step: action(step) if next(calls) == number else call(step))
        yield


def interrupt(step):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("step", "settings"),
    [(3, {}), (17, {}), (35, {"links": 0})],  # Beside counts, a network adds nothing here and is not refitted.
    ids=["before validating", "midway", "while refitting"],
)
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, step, settings):
    old = fit(settings=settings | {"seed": 9}, out=tmp_path)
    with at_step(step, interrupt), pytest.raises(KeyboardInterrupt):
        fit(settings=settings, out=tmp_path, overwrite=True)
    assert_same_weights(Recommender.load(tmp_path, device="cpu"), old)
    assert_same_weights(fit(settings=settings, out=tmp_path, resume=True), fit(settings=settings))


def test_a_finished_run_can_be_extended(tmp_path):
    fit(settings={"max_steps": 15}, out=tmp_path)
    assert_same_weights(fit(out=tmp_path, resume=True), fit())


def test_a_run_is_not_replaced_or_mixed_up_unasked(tmp_path):
    fit(out=tmp_path)
    with pytest.raises(InputError, match="already holds a run"):
        fit(out=tmp_path)
    with pytest.raises(InputError, match="started with seed=0"):
        fit(settings={"seed": 1}, out=tmp_path, resume=True)
    with pytest.raises(InputError, match="other data"):
        fit(as_events(ring_walks(seed=1)), out=tmp_path, resume=True)
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another run"):
        fit(out=tmp_path, overwrite=True)


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_twenty_kills_at_random_moments_lose_nothing(tmp_path):
    subprocess.run(
        [
            sys.executable,
            "-c",
            f"from tests.recommender.test_running import kill_and_resume as run; run({str(tmp_path)!r})",
        ],
        check=True,
    )


def kill_and_resume(folder):
    """Forks its runs, to spare twenty imports of torch. A checkpoint every other step makes kills hit saves too."""
    torch.set_num_threads(1)
    settings, rng = {"max_steps": 300, "validate_every": 2}, random.Random(0)
    old = fit(settings={"seed": 9}, out=folder)
    with at_step(1, interrupt), pytest.raises(KeyboardInterrupt):
        fit(settings=settings, out=folder, overwrite=True)
    started = time.perf_counter()
    unbroken = fit(settings=settings)
    seconds = time.perf_counter() - started
    for _ in range(20):
        if (child := os.fork()) == 0:
            fit(settings=settings, out=folder, resume=True)
            os._exit(0)
        time.sleep(rng.uniform(0, seconds / 10))
        os.kill(child, 9)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -9)
        survivor = Recommender.load(folder, device="cpu")
        assert_same_weights(survivor, old if survivor.fitted.seed == 9 else unbroken)
    assert_same_weights(fit(settings=settings, out=folder, resume=True), unbroken)


def test_a_nan_loss_keeps_the_best_model(folder):
    def poison(step):
        step.model.embeddings.data.fill_(torch.nan)
        return torch.tensor(torch.nan)

    with at_step(25, poison), pytest.warns(UserWarning, match="diverged at step 25"):
        survivor = fit(folder)
    assert_same_weights(survivor, fit(folder, {"max_steps": 20}))


def test_tensorboard_log(tmp_path):
    curve = fit(out=tmp_path, tensorboard=True).metrics["curve"]
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("valid/recall@20")
    assert [event.value for event in logged] == pytest.approx([point["recall"] for point in curve])


def test_the_saved_model_has_learnt_the_held_out_events_and_says_so():
    events = as_events({user: [*walk, "last"] for user, walk in ring_walks().items()})
    judged, refitted = (fit(events, {"refit": refit}) for refit in (False, True))
    assert refitted.metrics["test"] == judged.metrics["test"] == judged.evaluate(events)["test"]
    with pytest.warns(UserWarning, match="No id in allow"):
        assert judged.recommend(["u0"], allow=["last"], filter_seen=False).empty
    assert not refitted.recommend(["u0"], allow=["last"], filter_seen=False).empty
    assert "before it learnt" in refitted.evaluate(events)["figures_of"]


def test_learnt_events_are_never_targets():
    walks, model = ring_walks(), fit()
    newer = as_events(walks | {user: [*walks[user], "i0"] for user in ["u1", "u2", "u3"]})
    figures = model.evaluate(newer)
    assert figures["test"]["users"] == 3 and "valid" not in figures
    with pytest.raises(InputError, match="has learnt every event"):
        model.evaluate(as_events(dict(list(walks.items())[:50])))


@pytest.mark.parametrize("whole", [True, False], ids=["whole log", "new events only"])
def test_update_learns_a_new_item_and_keeps_the_rest(saved, whole):
    walks, model = ring_walks(), Recommender.load(saved)
    tomorrow = {f"new{user}": ["i20", "i21", "Z"] for user in range(20)} | {"u50": ["i77"]}
    log = walks | tomorrow | {"u50": [*walks["u50"], "i77"]} if whole else tomorrow
    model.update(as_events(log), steps=60, progress=False).save(saved)
    model = Recommender.load(saved)
    assert "Z" in model.recommend(histories={"": ["i20", "i21"]}, k=3).item_id.tolist()
    assert set(model.recommend(histories={"": ["i60", "i61"]}, k=3).item_id) <= {f"i{at}" for at in range(62, 68)}
    assert model.fitted.events.to_frame().query("user_id == 'u50'").item_id.tolist() == [*walks["u50"], "i77"]
    assert len(model.recommend(["new0", "u199"], k=1)) == 2 and "before this update" in model.metrics["figures_of"]


def test_update_asks_when_the_overlap_is_unclear(saved):
    with pytest.raises(InputError, match="--append"):
        Recommender.load(saved).update(as_events(dict(list(ring_walks().items())[:100])))


def test_one_user_and_one_user_with_a_million_events():
    assert len(fit(as_events({"u": "abcab"})).recommend(["u"], filter_seen=False)) == 3
    million = Interactions.from_columns(np.zeros(10**6, int), np.arange(10**6) % 500)
    assert len(fit(million, {"max_steps": 2}).recommend([0], filter_seen=False)) == 20


def test_one_item_and_a_catalogue_too_large_are_refused(monkeypatch):
    with pytest.raises(InputError, match="fewer than two distinct items"):
        fit(as_events({"u": "aaaa", "v": "aaaaa"}))
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**28)
    with pytest.raises(InputError, match=r"catalogue of .* items is too large"):
        fit(Interactions.from_columns(np.arange(500_000) // 1000, np.arange(500_000)))


@pytest.mark.parametrize("model", ["bipcl", "dsie"])
def test_the_memory_guard_counts_the_square_of_the_history(monkeypatch, model):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**29)
    long = Interactions.from_columns(np.arange(2000) // 1000, np.arange(2000) % 50)
    with pytest.raises(InputError, match="histories of 512 events is too large"):
        Recommender(model, "paper", dim=4, batch_size=256, max_history=512, max_steps=1).fit(long)


def test_a_long_phase_says_how_far_its_outermost_loop_is(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_SECONDS", -1)
    for is_shown in (True, False):
        with progress.Phases(is_shown).timed("counts"):
            assert [list(progress.tracked("ab", 2)) for _ in progress.tracked(range(3), 3)] == [["a", "b"]] * 3
    assert capsys.readouterr().err.splitlines() == [f"counts, part {part} of 3" for part in (1, 2, 3)]


def test_a_refused_run_leaves_no_folder(tmp_path):
    with pytest.raises(InputError, match="too small"):
        fit(as_events({"u": ["a", "b"]}), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
