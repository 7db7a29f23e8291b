"""The docs' Python examples run, their table of settings is true, and the API reference is current."""

import re
import runpy
from pathlib import Path
from unittest import mock

import pytest

from bipcl.models import MODELS
from bipcl.models.base import LogShape

YELP = LogShape(items=14_142, events=161_000, history=11, targets=2.5)
ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(MODELS):
        exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("name", ["bipcl", "dsie"])
@pytest.mark.parametrize(("column", "preset"), [(1, "default"), (2, "paper")])
def test_table_of_settings(name, column, preset):
    sections = (ROOT / "docs/settings.md").read_text().split("\n## ")
    shared, own = (next(text for text in sections if text.lower().startswith(title)) for title in ("every", name))
    rows = re.findall(r"^\| `(\w+)` \| (\S+?)\*? \| (\S+?)\*? \|", shared + own, re.MULTILINE)
    settings = vars(MODELS[name].settings_type.of(MODELS[name].preset_for(preset, YELP)))
    assert {row[0]: row[column] for row in rows} == {
        name: str(value).lower().removesuffix(".0").strip("()").replace(" ", "") for name, value in settings.items()
    }


def test_the_api_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/make_api.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text("utf-8") == page, "docs/api.md is stale. Run: python docs/make_api.py"
