import pytest

from mpt.config import load_config
from mpt.errors import InputError


@pytest.fixture
def load(tmp_path):
    """Load `train.yaml`, laid over the least that a config needs."""
    (tmp_path / "minimal.yaml").write_text("model: {target: net.py:Net}\ndata: {train: data.py:train}\n")

    def load(text="", *overrides):
        (tmp_path / "train.yaml").write_text(f"{text}\nbase: minimal.yaml\n", encoding="utf-8")
        return load_config(tmp_path / "train.yaml", overrides)

    return load


@pytest.fixture
def refusal(load, tmp_path):
    def refusal(text="", *overrides):
        with pytest.raises(InputError) as caught:
            load(text, *overrides)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal
