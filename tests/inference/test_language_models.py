import json
import shutil

import pytest
import torch

from mpt.checkpoint import weights
from mpt.checkpoint.weights import load_weights
from mpt.inference.loading import load_model, verified
from mpt.inference.request import ModelRequest
from mpt.models.gpt import GPT
from mpt.models.hf_export import export_pretrained
from tests.support import tiny_hf
from tests.support.chat_templates import TEMPLATES, save_llama
from tests.support.tiny_hf import write_records

transformers = pytest.importorskip("transformers")

ANSWERS = {"2+2?": "Four.", "And twice that?": "Café 8", "Sky?": "Blue", "The colour of grass?": "Green."}


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def exported(run, out, merge=False):
    export_pretrained(run.folder, load_weights(run.folder), out, torch.float32, merge)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    model = transformers.AutoModelForCausalLM.from_pretrained(out)

    def reply(prompt, most=10):
        if isinstance(prompt, str):
            inputs = tokenizer(prompt, return_tensors="pt")
        else:
            inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=most)[0, inputs["input_ids"].shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    return reply


@pytest.fixture(scope="module")
def tutor(train, tmp_path_factory):
    """A run that has learnt ANSWERS by heart, and transformers' replies on its export."""
    folder = tmp_path_factory.mktemp("tutor")
    source = write_records(folder / "a.jsonl", [{"messages": chat(*pair)} for pair in ANSWERS.items()])
    data = {"train": source, "chat_template": TEMPLATES["qwen2"]}
    run = train({"hf": save_llama(folder / "base")}, data, steps=120)
    (folder / "a.jsonl").unlink()
    return run.folder, exported(run, folder / "out")


def test_predictions_are_the_exports_and_leave_the_last_answer_out(mpt, tutor, tmp_path):
    run, reply = tutor
    prompts = [*(chat(question) for question in ANSWERS), chat("Sky?", "Blue", "2+2?")]
    records = [{"id": at, "messages": p + chat("", "No.")[1:] * (at % 2)} for at, p in enumerate(prompts)]
    write_records(tmp_path / "new.jsonl", records)
    rows = mpt.rows("predict", run, "new.jsonl", "--max-new-tokens", 10)
    assert rows == [r | {"prediction": reply(p)} for r, p in zip(records, prompts, strict=True)]
    assert [row["prediction"] for row in rows[:4]] == list(ANSWERS.values())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "instruction\nSky?\n"),
        ("a.csv", "prompt,instruction,output\n2+2?,Sky?,Blue\n"),
        ("a.jsonl", '{"prompt": "Sky?"}'),
        ("a.txt", "Sky?\n"),
    ],
)
def test_a_bare_question_goes_through_the_template_that_the_run_learnt(mpt, tutor, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert [row["prediction"] for row in mpt.rows("predict", tutor[0], name)] == ["Blue"]


def test_an_answer_that_is_cut_is_reported_and_draws_follow_the_seed(mpt, tutor, tmp_path):
    file = write_records(tmp_path / "a.jsonl", [{"prompt": "Sky?"}] * 4)["path"]
    assert mpt.rows("predict", tutor[0], file, "--max-new-tokens", 2)[0]["prediction"] == "Bl"
    assert "4 of 4 records have a prediction that was cut short" in mpt.stderr
    drawn = ["predict", tutor[0], file, "--max-new-tokens", 6, "--temperature", 5]
    assert mpt(*drawn) == mpt(*drawn) != mpt(*drawn, "--seed", 1)


def test_chat_takes_a_line_as_a_turn_and_keeps_the_history(mpt, tutor):
    run, reply = tutor
    second = reply(chat("And twice that?", "Café 8", "Sky?"))
    assert (
        mpt("chat", run, "--max-new-tokens", 10, typed="And twice that?\n\nSky?\n") == f"Café 8\n{second}\n"
    )


def test_an_adapter_completes_prompts_as_its_merged_export_does_up_to_its_last_position(mpt, train, tmp_path):
    texts = tiny_hf.sentences(5)
    source = write_records(tmp_path / "a.jsonl", [{"prompt": text, "completion": " home"} for text in texts])
    model = {"hf": tiny_hf.save_gpt(tmp_path / "base"), "lora": {"rank": 2}}
    run = train(model, {"train": source, "val": source})
    reply = exported(run, tmp_path / "out", merge=True)
    assert mpt.rows("eval", run.folder, "--json") == [pytest.approx(run.metrics | {"samples": 5}, rel=1e-5)]
    file = write_records(tmp_path / "b.jsonl", [{"prompt": text} for text in [*texts, "1" * 125, "1" * 200]])
    rows = mpt.rows("predict", run.folder, file["path"], "--max-new-tokens", 10)
    expected = [*map(reply, texts), reply("1" * 125, most=3), reply("1" * 118)]
    assert [row["prediction"] for row in rows] == expected
    assert "1 of 7 records have a prompt that is too long" in mpt.stderr
    assert mpt("chat", run.folder, "--max-new-tokens", 10, typed=texts[0]) == expected[0] + "\n"
    assert "each line as a prompt of its own" in mpt.stderr


def test_the_built_in_gpt_writes_its_likeliest_bytes(mpt, train, tmp_path):
    (tmp_path / "a.txt").write_text("abcdefgh" * 40)
    sizes = {"width": 16, "depth": 1}
    run = train({"name": "gpt", "args": sizes}, {"train": str(tmp_path / "a.txt"), "max_length": 4}, steps=30)
    model = GPT(256, 4, **sizes).eval()
    model.load_state_dict(run.weights())
    (tmp_path / "b.txt").write_text("ab\ncdefgha\n")
    for row in mpt.rows("predict", run.folder, tmp_path / "b.txt", "--max-new-tokens", 5):
        tokens = list(row["text"].encode())
        for _ in range(5):
            tokens.append(int(model(torch.tensor([tokens[-4:]]))[0, -1].argmax()))
        assert row["prediction"] == bytes(tokens[-5:]).decode(errors="replace")


def test_an_override_never_has_trained_text_scored_as_held_out(mpt, train, tmp_path):
    (text := tmp_path / "a.txt").write_text(" ".join(map(str, range(150))))
    data = {"train": str(text), "max_length": 64, "val_fraction": 0.25}
    run = train({"name": "gpt", "args": {"width": 16, "depth": 1}}, data).folder
    for override in ("data.max_length=48", "data.max_length=63", "data.val_fraction=0.5"):
        mpt.refuses(f"another {override.partition('=')[0]},.*--data PATH", "eval", run, override)
    mpt("eval", run, "data.max_length=64")
    mpt("eval", run, "data.max_length=48", "--data", text)


def test_records_may_be_cut_for_scoring_while_the_same_ones_are_held_out(mpt, train, tmp_path):
    records = [{"text": f"{'ab'[n % 2]} cat sat on the mat, {n} times over"} for n in range(20)]
    data = {"train": write_records(tmp_path / "a.jsonl", records) | {"pack": False}}
    run = train({"hf": save_llama(tmp_path / "base")}, data | {"val_fraction": 0.2}).folder
    assert json.loads(mpt("eval", run, "data.max_length=60", "--json"))["samples"] == 4
    mpt.refuses("--data PATH", "eval", run, "data.max_length=4")  # which makes copies of them


def test_an_adapters_base_is_checked_once_and_only_where_it_is_read(mpt, train, tmp_path, monkeypatch):
    source = write_records(tmp_path / "a.jsonl", [{"prompt": q, "completion": a} for q, a in ANSWERS.items()])
    run = train({"hf": save_llama(tmp_path / "base"), "lora": {}}, {"train": source}).folder
    request = verified(ModelRequest.of_run(run, [], None))
    with monkeypatch.context() as patch:  # as in a worker's process
        patch.setattr(weights, "_whole", set())
        patch.delattr(weights, "file_checksum")
        patch.delattr(weights, "matches_seal")
        load_model(request, request.workers())

    frozen = run / "frozen.safetensors"
    frozen.write_bytes(frozen.read_bytes()[:-8] + bytes(8))
    message = "frozen weights, and does not match its checksum"
    mpt.refuses(message, "eval", run, "--data", source, "--checkpoint", "latest")
    mpt.refuses(message, "export", run, "merged", "--merge")
    shutil.rmtree(run / "checkpoints")
    mpt.refuses(message, "predict", run, source)
    mpt("export", run, "adapter")


def test_a_file_without_the_runs_field_is_told_of_that_field_alone(mpt, tutor, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"words": "cat"}\n')
    message = 'fields words, but this run reads the field "prompt". Name its column with --field prompt='
    mpt.refuses(message, "predict", tutor[0], tmp_path / "a.jsonl")


def test_a_missing_file_is_not_said_to_be_relative_to_a_config(mpt, tutor, tmp_path):
    mpt.refuses(r"no file found at \S+a\.jsonl\.$", "predict", tutor[0], tmp_path / "a.jsonl")
