"""Terms that a model adds to its own loss are trained."""

import json
from pathlib import Path

import pytest
import torch

from mpt.tasks.build import build_data, build_model, build_objective
from tests.support import fine_tunes, tiny_hf
from tests.support.building import configure, data_of, whole
from tests.support.tiny_hf import write_records
from tests.support.tiny_lms import tiny_lm

transformers = pytest.importorskip("transformers")

TEXTS = tiny_hf.sentences(24)
RECORDS = {
    "causal-lm": [{"text": text} for text in TEXTS[:4]],
    "classification": [{"text": text, "label": at % 2} for at, text in enumerate(TEXTS[:4])],
    "seq2seq": [{"prompt": text, "completion": text[:7]} for text in TEXTS[:4]],
}
BART = {"vocab_size": 300, "d_model": 8, "dropout": 0.0, "max_position_embeddings": 128}
BART |= {
    f"{side}_{key}": 1 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")
}


def penalty(logits):
    return 1e-3 * logits.logsumexp(-1).square().mean()


def penalize(module, args, kwargs, output):
    if kwargs.get("labels") is not None and module.training:
        output.loss = output.loss + penalty(output.logits)


def prepared(folder, base, task, hook=None, trusted=False, **train):
    config = configure(
        write_records(folder / "a.jsonl", RECORDS[task]), model={"hf": base, "trust_remote_code": trusted}
    )
    config = config.model_copy(update={"train": config.train.model_copy(update=train)})
    data = build_data(config)
    built = build_model(config, data)
    if hook:
        built.module.register_forward_hook(hook, with_kwargs=True)
    objective = build_objective(config, built, data)
    objective.task.prepare(built.module)
    return built.module, objective, whole(data.train)


@pytest.mark.parametrize("task", RECORDS)
@pytest.mark.parametrize("fast_path", [True, False])
def test_a_term_is_trained_and_left_out_of_validation(tmp_path, gpt, task, fast_path):
    base = gpt
    if task == "seq2seq":
        base = tiny_hf.save_gpt(tmp_path / "bart")
        transformers.BartForConditionalGeneration(transformers.BartConfig(**BART)).save_pretrained(base)
    assert not prepared(tmp_path, base, task, fast_path=fast_path)[1].task.has_own_terms
    model, objective, batch = prepared(tmp_path, base, task, penalize, fast_path=fast_path)
    own = model(**batch)
    assert objective.train(model, batch, 4).loss.item() == pytest.approx(own.loss.item(), rel=1e-6)
    without = (own.loss - penalty(own.logits)).item()
    assert objective.evaluate(model, batch, 4).loss.item() == pytest.approx(without, rel=1e-5)
    model, objective, batch = prepared(tmp_path, base, task, penalize, own_loss_terms=False)
    assert objective.train(model, batch, 4).loss.item() == pytest.approx(without, rel=1e-5)


@pytest.mark.parametrize("hook", [None, penalize])
def test_a_model_that_does_not_shift_its_labels_still_learns_the_next_token(tmp_path, hook):
    base = tiny_hf.save_gpt(tmp_path / "bart")
    transformers.BartForCausalLM(transformers.BartConfig(**BART)).save_pretrained(base)
    model, objective, batch = prepared(tmp_path, base, "causal-lm", hook)
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    expected = torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
    )
    expected += penalty(logits) if hook else 0
    assert objective.task.has_own_terms == bool(hook)
    assert objective.train(model, batch, 4).loss.item() == pytest.approx(expected.item(), rel=1e-5)


def test_packed_records_stay_apart_under_a_models_own_loss(tmp_path, gpt):
    model, objective, _ = prepared(tmp_path, gpt, "causal-lm", penalize)
    rows = torch.arange(5, 11).view(2, 3)
    packed = {"input_ids": rows.view(1, 6), "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])}
    output = objective.train(model, packed, 1)
    assert (output.loss.item(), output.weight) == (pytest.approx(model(rows, labels=rows).loss.item()), 4)


def test_a_run_trains_bambas_z_loss(pool, tmp_path):
    base = tiny_hf.save_gpt(tmp_path / "bamba")
    sizes = {"num_hidden_layers": 1, "attn_layer_indices": [0], "mamba_n_heads": 4}
    model = tiny_lm("bamba", vocab_size=300, z_loss_coefficient=0.1, **sizes)
    model.save_pretrained(base)
    records = [{"text": "the cat sat"}] * 24  # of one length, so that the term is a plain mean over samples
    run = pool.train(fine_tunes.records_job(tmp_path, {"hf": base}, records, records[:2]), tmp_path / "run")
    batch = whole(data_of(tmp_path / "val.jsonl", model={"hf": base}).train)
    expected = fine_tunes.plain_losses(model, lambda _: model(**batch, use_cache=False).loss, records)
    assert run.series("loss") == pytest.approx(expected, abs=1e-4)


def hinge(module, args, kwargs, output):
    if kwargs.get("labels") is not None:
        output.loss = output.loss + (output.logits - 30).relu().mean()


def ramp(module, args, kwargs, output):
    if kwargs.get("labels") is not None:
        output.loss = torch.stack([output.loss, 0.0 * penalty(output.logits)]).sum()


@pytest.mark.parametrize("task", ["causal-lm", "classification"])
@pytest.mark.parametrize("hook", [hinge, ramp])
def test_a_term_that_is_zero_at_the_start_is_found(tmp_path, gpt, task, hook):
    assert prepared(tmp_path, gpt, task, hook)[1].task.has_own_terms


LATE_TERM = """
from transformers import GPT2LMHeadModel


class Late(GPT2LMHeadModel):
    passes = 0

    def forward(self, input_ids=None, attention_mask=None, labels=None, return_dict=True, **others):
        output = super().forward(input_ids, attention_mask=attention_mask, labels=labels, **others)
        self.passes += 1
        if labels is not None and self.passes > 2:
            {}
        return output if return_dict else (output.loss,) + (output.logits,)
"""


@pytest.mark.parametrize(
    "line",
    [
        "output.loss += output.logits.mean()",
        "output['loss'] = output['loss'] + output.logits.mean()",
        "ce = output.loss; output.loss = ce + output.logits.mean()",
        "pass",
    ],
)
def test_a_term_that_a_checkpoints_code_adds_only_later_is_trained(tmp_path, monkeypatch, line):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    base, module = Path(tiny_hf.save_gpt(tmp_path / "base")), f"late_{len(line)}"
    (base / f"{module}.py").write_text(LATE_TERM.format(line))
    config = json.loads((base / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": f"{module}.Late"}
    (base / "config.json").write_text(json.dumps(config))
    model, objective, batch = prepared(tmp_path, str(base), "causal-lm", trusted=True)
    assert objective.task.has_own_terms == (line != "pass")
    first, _, third = (objective.train(model, batch, 4).loss.item() for _ in range(3))
    assert third - first == pytest.approx(model(**batch).logits.mean().item() * (line != "pass"), abs=1e-5)
