import pytest

from tests.support import tiny_hf


@pytest.fixture(scope="session")
def gpt(tmp_path_factory):
    pytest.importorskip("transformers")
    return tiny_hf.save_gpt(tmp_path_factory.mktemp("gpt"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    pytest.importorskip("transformers")
    return tiny_hf.save_distilbert(tmp_path_factory.mktemp("bert"))
