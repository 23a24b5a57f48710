import math
import os
import shutil

import pytest
import torch

from mpt.errors import InputError
from mpt.tasks.trained import load_trained
from tests.support import fine_tunes, tiny_hf
from tests.support.building import data_of, everything_of, whole
from tests.support.pretend_cuda import pretend_gpu
from tests.support.tiny_hf import write_records

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

TRIPLES = list(zip(*(tiny_hf.sentences(30, seed) for seed in range(3)), strict=True))
TEXTS = [{"prompt": prompt, "chosen": f" {a}", "rejected": f" {b}"} for prompt, a, b in TRIPLES]
CHATS = [
    {
        "prompt": [{"role": "user", "content": prompt}],
        "chosen": [{"role": "assistant", "content": a}],
        "rejected": [{"role": "assistant", "content": b}],
    }
    for prompt, a, b in TRIPLES
]


def trl_trainer(folder, gpt, records, lora):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    arguments = trl.DPOConfig(
        str(folder), beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=128, fan_in_fan_out=True))
    data = datasets.Dataset.from_list(records)
    return trl.DPOTrainer(model, args=arguments, train_dataset=data, processing_class=tokenizer)


@pytest.mark.parametrize(
    ("records", "lora"), [(TEXTS, None), (CHATS, {"rank": 2, "alpha": 128})], ids=["full", "lora"]
)
def test_two_unequal_workers_follow_trl(pool, tmp_path, gpt, records, lora):
    model = {"hf": gpt, "lora": lora, "dpo": {"beta": 0.3}}
    run = pool.train(fine_tunes.records_job(tmp_path, model, records[:24], records[24:]), tmp_path / "run")
    trainer = trl_trainer(tmp_path / "trl", gpt, records, lora)
    samples = trainer.train_dataset.to_list()

    def loss_of(some):
        return trainer.compute_loss(trainer.model, trainer.data_collator(some))

    expected = fine_tunes.plain_losses(trainer.model, loss_of, samples)
    assert run.series("loss") == pytest.approx(expected, abs=1e-4)
    assert abs(expected[-1] - math.log(2)) > 1e-3
    trainer.model.eval()
    loss, logged = loss_of(samples[24:]).item(), trainer._metrics["eval"]
    theirs = [loss, logged["rewards/accuracies"][-1], logged["rewards/margins"][-1]]
    ours = [run.metrics[f"val_{name}"] for name in ("loss", "reward_accuracy", "reward_margin")]
    assert ours == pytest.approx(theirs, abs=1e-4)

    exported = transformers.AutoModelForCausalLM.from_pretrained(fine_tunes.export(run, tmp_path / "out"))
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(exported(tokens).logits, trainer.model(tokens).logits, atol=1e-4, rtol=0)
    trained = load_trained(run.folder)
    again = trained.objective.evaluate(trained.model, whole(trained.open()), 6)
    assert again.loss.item() == pytest.approx(run.metrics["val_loss"], abs=1e-5)


def test_a_resumed_run_keeps_the_starting_model_as_its_reference_without_the_cache(pool, tmp_path, gpt):
    job = fine_tunes.records_job(tmp_path, {"hf": gpt}, TEXTS[:24], TEXTS[24:])
    job["distributed"] = {"workers": 2, "policy": "ddp"}
    straight = pool.train(job, tmp_path / "straight")
    pool.train(job, tmp_path / "run", stop_after=2)
    shutil.rmtree(os.path.join(os.environ["MPT_CACHE_DIR"], "references"))
    resumed = pool.train(job, tmp_path / "run", resume=True)
    torch.testing.assert_close(resumed.weights(), straight.weights(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("room", "tried"), [(2, ["cuda"]), (1, ["cuda", "cuda"]), (0, ["cuda", "cuda", "cpu"])]
)
def test_a_reference_that_does_not_fit_runs_block_by_block_or_else_on_the_cpu(
    tmp_path, gpt, recwarn, room, tried
):
    source = write_records(tmp_path / "a.jsonl", TEXTS[5:8])
    data, built, objective = everything_of(source, model={"hf": gpt, "args": {"n_layer": 2}})
    shutil.rmtree(os.path.join(os.environ["MPT_CACHE_DIR"], "references"), ignore_errors=True)
    blocks, places = built.module.transformer.h, []

    def hold_to_the_room(module, _):
        if module is blocks[0].mlp:
            places.append(module.c_fc.weight.device.type)
        if sum(block.mlp.c_fc.weight.is_cuda for block in blocks) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")

    for block in blocks:
        block.mlp.register_forward_pre_hook(hold_to_the_room)
    with pretend_gpu():
        data.task.precompute(lambda: built.module, torch.device("cuda:0"))
        assert not any(weight.is_cuda for weight in built.module.parameters())
    assert places == tried
    assert any("on the CPU" in str(each.message) for each in recwarn) == (room == 0)
    loss = objective.train(built.module, whole(data.train), 3).loss
    assert loss.item() == pytest.approx(math.log(2), abs=1e-5)


def test_an_adapter_that_was_trained_before_is_part_of_the_reference(pool, tmp_path, gpt):
    model = {"hf": gpt, "lora": {"rank": 2}}
    first = pool.train(fine_tunes.records_job(tmp_path, model, TEXTS[:24], TEXTS[24:]), tmp_path / "first")
    model |= {"init_from": str(first.folder)}
    second = pool.train(fine_tunes.records_job(tmp_path, model, TEXTS[:24], TEXTS[24:]), tmp_path / "second")
    assert second.series("loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert second.metrics["val_reward_margin"] != 0


def test_dropout_is_off_and_a_frozen_adapter_stays_frozen(tmp_path, gpt):
    model = {"hf": gpt, "args": {"resid_pdrop": 0.5}, "lora": {"rank": 2}, "freeze": ["*lora_A*"]}
    data, built, objective = everything_of(write_records(tmp_path / "a.jsonl", TEXTS[:3]), model=model)
    assert objective.train(built.module, whole(data.train), 3).loss.item() == pytest.approx(math.log(2))
    assert all("lora_B" in name for name, p in built.module.named_parameters() if p.requires_grad)


def test_pairs_that_teach_nothing_are_reported_and_idle_keys_refused(tmp_path, gpt):
    source = write_records(tmp_path / "a.jsonl", [TEXTS[0], TEXTS[1] | {"rejected": TEXTS[1]["chosen"]}])
    data = data_of(source, model={"hf": gpt})
    assert data.train.size == 1 and "records-same-answers" in [note.code for note in data.notes]
    with pytest.raises(InputError, match="loss does nothing"):
        data_of(source, model={"hf": gpt}, loss="mse")
    with pytest.raises(InputError, match=r"model\.dpo does nothing"):
        data_of(write_records(tmp_path / "b.jsonl", [{"text": "a"}]), model={"hf": gpt, "dpo": {"beta": 1}})


def test_tools_reach_the_template_and_what_it_drops_is_reported(tmp_path, gpt):
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    source = write_records(tmp_path / "a.jsonl", [CHATS[0] | {"tools": tools}])
    with pytest.raises(InputError, match='"tools" that the chat template leaves out'):
        data_of(source, model={"hf": gpt})

    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt)
    tokenizer.chat_template = "{{ tools | tojson }}" + tiny_hf.TEMPLATE
    tokenizer.save_pretrained(folder := shutil.copytree(gpt, tmp_path / "with-tools"))
    batch = whole(data_of(source, model={"hf": str(folder)}).train)
    chosen = batch["input_ids"][0, 0][batch["attention_mask"][0, 0] != 0]
    messages = CHATS[0]["prompt"] + CHATS[0]["chosen"]
    assert tokenizer.decode(chosen) == tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    with pytest.raises(InputError, match='"tools" needs a chat template'):
        data_of(write_records(tmp_path / "b.jsonl", [TEXTS[0] | {"tools": tools}]), model={"hf": gpt})


@pytest.mark.parametrize(("fraction", "said"), [(0.1, True), (0.2, False)])
def test_holding_out_very_few_samples_is_remarked_on(tmp_path, gpt, fraction, said):
    data = data_of(
        write_records(tmp_path / "a.jsonl", TEXTS), model={"hf": gpt}, data={"val_fraction": fraction}
    )
    assert ("few-held-out" in [note.code for note in data.notes]) == said
