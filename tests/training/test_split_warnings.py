"""A batch that is cut by its tokens is as divided as one that is cut by `micro_batch_size`."""

import pytest

from tests.support import fine_tunes, tiny_hf
from tests.support.tiny_lms import tiny_lm

pytest.importorskip("transformers")

RECORDS = [{"text": text} for text in tiny_hf.sentences(12)]
BUDGETS = pytest.mark.parametrize(("tokens", "divided"), [(24, True), (10_000, False)])


def warnings_of(pool, folder, model, tokens, **keys):
    config = fine_tunes.records_job(folder, {"hf": model}, RECORDS, [{"text": RECORDS[0]["text"] * 2}]) | keys
    config["distributed"] = {"workers": 1}
    config["train"] |= {"steps": 1, "micro_batch_tokens": tokens}
    run = pool.train(config, folder / "run", check=True)
    return [note["code"] for note in run.notes() if note["severity"] == "warning"]


@BUDGETS
def test_a_loss_that_compares_samples_is_warned_of(pool, tmp_path, tokens, divided):
    model, loss = tiny_hf.save_gpt(tmp_path / "gpt"), "tests.support.contrastive:spread_loss"
    assert warnings_of(pool, tmp_path, model, tokens, loss=loss) == ["coupled-samples"] * divided


@BUDGETS
def test_a_routers_loss_is_warned_of(pool, tmp_path, tokens, divided):
    model = tiny_hf.save_gpt(tmp_path / "experts")
    tiny_lm("mixtral", vocab_size=300, num_local_experts=4, output_router_logits=True).save_pretrained(model)
    assert warnings_of(pool, tmp_path, model, tokens) == ["router-loss"] * divided
