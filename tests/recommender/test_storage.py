import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from bipcl import InputError, Recommender
from bipcl.storage.files import FORMAT_VERSION
from tests.support.logs import TINY, as_events, ring_walks

FIXTURES = Path(__file__).parent / "saved_models"


def test_round_trip(trained, saved, folder):
    loaded = Recommender.load(saved)
    pd.testing.assert_frame_equal(loaded.recommend(["u3", "u70"]), trained.recommend(["u3", "u70"]))
    assert loaded.evaluate(folder)["test"] == json.loads((saved / "metrics.json").read_text())["test"]
    assert {path.suffix for path in saved.iterdir()} == {".json", ".safetensors", ".html"}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_released_format_opens_whole(version):
    expected = pd.read_csv(FIXTURES / f"format{version}.csv")
    actual = Recommender.load(FIXTURES / f"format{version}", device="cpu").recommend(["u0", "u1"], k=5)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-4)


def test_a_run_of_format_1_resumes_with_the_preset_of_its_day(tmp_path):
    shutil.copytree(FIXTURES / "format1-run", tmp_path, dirs_exist_ok=True)
    began = json.loads((tmp_path / "checkpoint/model.json").read_text())
    settings = TINY | {"dim": 4, "heads": 1, "feed_forward": 4, "intents": 2, "validate_every": 10, "device": "cpu"}
    for steps in (20, 30):
        run = Recommender(**settings, max_steps=steps).fit(as_events(ring_walks(30, 20)), out=tmp_path, resume=True)
        assert run.metrics["steps"] == steps and run.metrics["curve"][:1] == began["progress"]["curve"]
        assert run.fitted.scorer.bonus is None


@pytest.mark.parametrize("failing", ["tensors", "model.json"])
def test_a_failed_save_keeps_the_previous_model(trained, saved, folder, monkeypatch, failing):
    other, replace = Recommender(**TINY, max_steps=1).fit(folder, progress=False), Path.replace

    def fail(self, target):
        if target.name.startswith(failing):
            raise OSError("No space left on device")
        return replace(self, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "replace", fail)
        other.save(saved)
    assert Recommender.load(saved).metrics == trained.metrics
    other.save(saved)
    assert len(list(saved.iterdir())) == 4


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*.safetensors", lambda content: content[:-1] + b"\x55", "checksum"),
        ("model.json", lambda content: content[:50], "damaged"),
        ("model.json", lambda content: content.replace(b'"item_ids"', b'"x"'), "lacks 'item_ids'"),
        ("model.json", lambda content: content.replace(b'"format_version": ', b'"format_version": 9'), "Upgrade bipcl"),
    ],
)
def test_damaged_or_newer_model(saved, pattern, change, message):
    (path,) = saved.glob(pattern)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        Recommender.load(saved)
