import runpy

import pytest
import torch
import yaml

from mpt.config import load_config
from tests.support.pages import ROOT, blocks

EXAMPLE = ROOT / "examples/speller"


def test_the_port_ends_at_the_plain_scripts_weights_on_two_workers(pool, tmp_path, capsys):
    plain = runpy.run_path(str(EXAMPLE / "plain.py"))["main"](epochs=1, shuffle=False)
    config = yaml.safe_load((EXAMPLE / "train.yaml").read_text())
    config["data"]["shuffle"], config["train"]["epochs"] = False, 1
    config |= {"precision": {"mode": "fp32"}, "distributed": {"workers": 2}}
    run = pool.train(config, tmp_path / "run", workdir=EXAMPLE)
    torch.testing.assert_close(run.weights(), dict(plain.state_dict()), rtol=0, atol=2e-4)
    assert run.metrics["val_loss"] == pytest.approx(float(capsys.readouterr().out.split()[-1]), abs=2e-4)


def test_the_guide_shows_the_examples_config(tmp_path):
    shown = next(block for block in blocks("yaml") if block.page.name == "porting.md")
    (tmp_path / "train.yaml").write_text((EXAMPLE / "train.yaml").read_text())
    kept = load_config(tmp_path / "train.yaml")
    (tmp_path / "train.yaml").write_text(shown.text)
    assert load_config(tmp_path / "train.yaml") == kept
