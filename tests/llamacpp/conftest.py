import shutil
from functools import cache

import pytest

from tests.llamacpp.models import save_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Give the folder of one of `MODELS`, which must not be changed."""
    root = tmp_path_factory.mktemp("models")
    return cache(lambda name: save_model(root / name.replace(" ", "-"), name))


@pytest.fixture
def llama(saved, here):
    """A Llama of the test's own, called `tiny`."""
    return shutil.copytree(saved("llama"), here / "tiny").relative_to(here)
