import gzip

import pytest

from bipcl import Interactions, Recommender
from tests.support.logs import TINY, ring_walks, write_split_folder


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_split_folder(tmp_path_factory.mktemp("split"), ring_walks())


@pytest.fixture(scope="session")
def trained(folder):
    return Recommender(**TINY, max_steps=200).fit(folder, progress=False)


@pytest.fixture
def saved(trained, tmp_path):
    trained.save(tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def read(tmp_path):
    def read(content, name="log.csv", **options):
        content = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return Interactions.read(tmp_path / name, **options)

    return read
