"""The docs' Python examples run, and their table of settings is true."""

import re
from pathlib import Path

import pytest

from bipcl.models.bipcl import Bipcl, BipclSettings

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.parametrize(("column", "preset"), [(1, "default"), (2, "paper")])
def test_table_of_settings(column, preset):
    rows = re.findall(r"^\| `(\w+)` \| (\S+?) \| (\S+?)\*? \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    settings = vars(BipclSettings.of(Bipcl.preset(preset, 14_142)))
    assert {row[0]: row[column] for row in rows} == {
        name: str(value).lower().removesuffix(".0") for name, value in settings.items()
    }
