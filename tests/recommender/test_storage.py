import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import torch

from bipcl import InputError, Interactions, Recommender
from bipcl.models.bipcl.settings import BipclSettings
from bipcl.storage import archive
from bipcl.storage.archive import FORMAT_VERSION
from bipcl.storage.migrations import migrate_checkpoint, migrate_model
from tests.support.logs import TINY, as_events, ring_walks

FIXTURES = Path(__file__).parent / "saved_models"


def test_round_trip(trained, saved, folder):
    loaded = Recommender.load(saved)
    pd.testing.assert_frame_equal(loaded.recommend(["u3", "u70"]), trained.recommend(["u3", "u70"]))
    assert loaded.evaluate(folder)["test"] == json.loads((saved / "metrics.json").read_text())["test"]
    assert {path.suffix for path in saved.glob("[!.]*")} == {".json", ".safetensors", ".html"}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_released_format_opens_whole(version, tmp_path):
    expected = pd.read_csv(FIXTURES / f"format{version}.csv")
    old = Recommender.load(FIXTURES / f"format{version}", device="cpu")
    old.save(tmp_path)
    for model in (old, Recommender.load(tmp_path, device="cpu")):
        pd.testing.assert_frame_equal(model.recommend(["u0", "u1"], k=5), expected, check_dtype=False, atol=1e-4)
    assert "Z" in old.update(as_events({"u0": "Z"}), append=True, steps=1, progress=False).events.item_ids


@pytest.mark.parametrize("version", range(1, 4))
def test_a_model_from_before_complete_fits_it_and_ranks_as_before(version, tmp_path):
    old = Recommender.load(FIXTURES / f"format{version}", device="cpu")
    before, completed = old.recommend(["u0", "u1"]), old.complete({"page": ["i3"]}, k=5)
    assert len(completed) == 5 and "i3" not in set(completed.item_id)
    old.save(tmp_path)
    loaded = Recommender.load(tmp_path, device="cpu")
    assert loaded.fitted.completer is not None
    pd.testing.assert_frame_equal(loaded.complete({"page": ["i3"]}, k=5), completed)
    pd.testing.assert_frame_equal(loaded.recommend(["u0", "u1"]), before)


def test_format_5_keeps_its_item_table_and_its_blend():
    model = Recommender.load(FIXTURES / "format5", device="cpu")
    completed = model.complete({"page": ["i21"], "cart": ["i3", "i9"]}, 5, where="category=even")
    expected = pd.read_csv(FIXTURES / "format5-complete.csv")
    pd.testing.assert_frame_equal(completed, expected, check_dtype=False, atol=1e-4)
    assert model.fitted.scorer.blend


def test_format_4_completes_as_it_did():
    completed = Recommender.load(FIXTURES / "format4", device="cpu").complete({"page": ["i3"], "cart": ["i3", "i9"]}, 5)
    pd.testing.assert_frame_equal(
        completed, pd.read_csv(FIXTURES / "format4-complete.csv"), check_dtype=False, atol=1e-4
    )


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_no_saved_model_depends_on_a_class_default(version):
    saved = migrate_model(archive.read_archive(FIXTURES / f"format{version}")).description
    assert saved["settings"].keys() == vars(BipclSettings()).keys()


def test_a_run_of_format_1_resumes_with_the_preset_of_its_day(tmp_path):
    shutil.copytree(FIXTURES / "format1-run", tmp_path, dirs_exist_ok=True)
    began = json.loads((tmp_path / "checkpoint/model.json").read_text())
    settings = TINY | {"dim": 4, "heads": 1, "feed_forward": 4, "intents": 2, "validate_every": 10, "device": "cpu"}
    for steps in (20, 30):
        run = Recommender(**settings, max_steps=steps).fit(as_events(ring_walks(30, 20)), out=tmp_path, resume=True)
        assert run.metrics["steps"] == steps and run.metrics["curve"][:1] == began["progress"]["curve"]
        assert run.fitted.scorer.bonus is None


def test_a_run_from_before_muon_stays_on_adamw():
    saved = migrate_checkpoint(archive.read_archive(FIXTURES / "format2-run/checkpoint")).description
    assert saved["settings"]["optimizer"] == "adamw"


def test_a_run_of_format_2_resumes_with_its_split_through_baskets(tmp_path):
    shutil.copytree(FIXTURES / "format2-run", tmp_path, dirs_exist_ok=True)
    began = json.loads((tmp_path / "checkpoint/model.json").read_text())
    rows = [(user, item, at // 2) for user, walk in ring_walks(30, 20).items() for at, item in enumerate(walk)]
    run = Recommender(max_steps=20, device="cpu").fit(
        Interactions.from_columns(*zip(*rows, strict=True)), out=tmp_path, resume=True
    )
    assert run.metrics["steps"] == 20 and run.metrics["curve"][:1] == began["progress"]["curve"]
    assert "last event" in run.metrics["held_out"]


def test_a_save_deletes_only_its_own_files(trained, saved):
    others = [
        saved / name for name in ("tensors-0123456789abcdef.safetensors", ".notes.partial", "tensors-old.safetensors")
    ]
    for path in others:
        path.write_text("mine")
    trained.save(saved)
    assert all(path.exists() for path in others)


def test_a_load_outlives_a_save_between_its_two_reads(saved, folder, monkeypatch):
    other, read = Recommender(**TINY, max_steps=1).fit(folder, progress=False), archive.read_description

    def read_then_replace(path):
        description = read(path)
        monkeypatch.undo()
        other.save(saved)
        return description

    monkeypatch.setattr(archive, "read_description", read_then_replace)
    assert Recommender.load(saved).metrics == other.metrics


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_two_savers_a_loader_and_random_kills(tmp_path):
    program = f"from tests.recommender.test_storage import save_load_and_kill as run; run({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", program], check=True)


def save_load_and_kill(folder, rounds=100):
    """Forks its savers, to spare importing torch for each."""
    torch.set_num_threads(1)
    folder, rng = Path(folder), random.Random(0)
    models = [Recommender(**TINY, max_steps=1, seed=seed, device="cpu") for seed in (0, 1)]
    for model in models:
        model.fit(as_events(ring_walks(30, 20)), progress=False).save(folder)

    def start_saver(model):
        if (child := os.fork()) == 0:
            try:
                while True:
                    model.save(folder)
            finally:
                os._exit(1)
        return child

    seeds = set()
    for number in range(rounds + 20):
        if number >= rounds and len(seeds) == 2:
            break
        longest = 0.1 if number < rounds else 3  # On a busy machine, no save may have ended so soon.
        savers, end = (
            [start_saver(model) for model in rng.sample(models, 2)],
            time.monotonic() + rng.uniform(0, longest),
        )
        try:
            while time.monotonic() < end:
                loaded = Recommender.load(folder, device="cpu")
                assert loaded.metrics == models[loaded.fitted.seed].metrics
        finally:
            for saver in savers:
                os.kill(saver, 9)
        assert all(os.waitstatus_to_exitcode(os.waitpid(saver, 0)[1]) == -9 for saver in savers)
        loaded, beside = Recommender.load(folder, device="cpu"), folder / "metrics.json"
        assert not beside.exists() or json.loads(beside.read_text()) == loaded.metrics
        seeds.add(loaded.fitted.seed)
    models[0].save(folder)
    assert seeds == {0, 1} and len(list(folder.iterdir())) == 5


@pytest.mark.parametrize("failing", ["tensors", ".report.html", "model.json"])
def test_a_failed_save_keeps_the_previous_model(trained, saved, folder, monkeypatch, failing):
    other, replace = Recommender(**TINY, max_steps=1).fit(folder, progress=False), Path.replace

    def fail(self, target):
        if target.name.startswith(failing):
            raise OSError("No space left on device")
        return replace(self, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "replace", fail)
        other.save(saved)
    assert Recommender.load(saved).metrics == trained.metrics == json.loads((saved / "metrics.json").read_text())
    other.save(saved)
    assert len([path for path in saved.iterdir() if path.name != ".lock"]) == 4


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*.safetensors", lambda content: content[:-1] + b"\x55", "checksum"),
        ("model.json", lambda content: content[:50], "damaged"),
        ("model.json", lambda content: content.replace(b'"item_ids"', b'"x"'), "checksum"),
        ("model.json", lambda content: content.replace(b'"format_version": ', b'"format_version": 9'), "Upgrade bipcl"),
    ],
)
def test_damaged_or_newer_model(saved, pattern, change, message):
    (path,) = saved.glob(pattern)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        Recommender.load(saved)
