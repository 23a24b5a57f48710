import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from mpt.checkpoint.weights import load_weights
from mpt.errors import InputError
from mpt.models.merge import merge_lazily
from mpt.models.restore import RunModel
from mpt.runs.folder import RunFolder
from mpt.tasks.trained import load_trained
from tests.support import fine_tunes, lora_models, oracle, tiny_hf
from tests.support.building import everything_of, whole

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

POINTS = oracle.toy("points")
NET = {"target": "tests.support.lora_models:Net"}


def test_a_users_model_trains_its_adapter_and_merges_into_its_own_state_dict(pool, tmp_path):
    torch.manual_seed(1)
    save_file(base := lora_models.Net().state_dict(), tmp_path / "base.safetensors")
    model = NET | {
        "init_from": str(tmp_path / "base.safetensors"),
        "lora": {"rank": 2, "modules_to_save": ["head"]},
    }
    run = pool.train(oracle.job(model=model, data={"val": POINTS}), tmp_path / "run")
    assert all("lora_" in name or "modules_to_save" in name or "norm" in name for name in run.weights())
    (tmp_path / "base.safetensors").unlink()
    trained = load_trained(run.folder)
    inputs, targets = whole(trained.open())
    merged, adapted = lora_models.Net().eval(), lora_models.Net().eval()
    _, weights = merge_lazily(RunModel.read(RunFolder(run.folder), load_weights(run.folder)).mapped())
    merged.load_state_dict({name: lazy.load() for name, lazy in weights.items()})
    adapted.load_state_dict(base)
    adapted = peft.PeftModel.from_pretrained(adapted, fine_tunes.export(run, tmp_path / "adapter"))
    for module in (trained.model, merged, adapted):
        assert F.cross_entropy(module(inputs), targets).item() == pytest.approx(
            run.metrics["val_loss"], abs=1e-5
        )
    moved = {name for name, tensor in merged.state_dict().items() if not tensor.equal(base[name])}
    assert {"stem.weight", "block.self_attn.out_proj.weight", "block.linear1.weight", "head.bias"} <= moved
    assert "block.linear1.bias" not in moved


@fine_tunes.IN_FULL_AND_WITH_LORA
def test_a_target_that_returns_a_transformers_model_exports_as_a_folder(pool, tmp_path, lora):
    gpt, user = tiny_hf.save_gpt(tmp_path / "gpt"), "tests.support.lora_models"
    model = {"target": f"{user}:language_model", "args": {"folder": gpt}, "lora": lora}
    data = {"train": oracle.toy("sentences"), "val": oracle.toy("sentences")}
    run = pool.train(
        oracle.job(model=model, data=data, step=f"{user}:step", train={"steps": 2}), tmp_path / "run"
    )
    batch = whole(everything_of(data["val"])[0].train)
    for merge in (True, False) if lora else (False,):
        out = fine_tunes.export(run, tmp_path / f"out-{merge}", merge)
        loss = lora_models.step(transformers.AutoModelForCausalLM.from_pretrained(out), batch)
        assert loss.item() == pytest.approx(run.metrics["val_loss"], abs=1e-5)
        assert transformers.AutoTokenizer.from_pretrained(out).eos_token == "<end>"
    assert not lora or all("lora_" in name for name in load_file(f"{out}/adapter_model.safetensors"))


def test_a_targets_pretrained_model_is_not_given_text_as_bytes(tmp_path):
    model = {
        "target": "tests.support.lora_models:language_model",
        "args": {"folder": tiny_hf.save_gpt(tmp_path)},
    }
    with pytest.raises(InputError, match="would get text as bytes"):
        everything_of(tiny_hf.write_records(tmp_path / "a.jsonl", [{"text": "a cat"}]), model=model)
