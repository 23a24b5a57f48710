"""From a file's records to what a language model learns, and on to its export."""

import pytest
import torch

from mpt.checkpoint.weights import load_weights
from mpt.data.datasets.collate import PadTokens
from mpt.errors import InputError
from mpt.models.hf_export import export_pretrained
from tests.support.building import data_of, everything_of, whole
from tests.support.chat_templates import TEMPLATES, save_llama
from tests.support.tiny_hf import write_records

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

QUESTION = {"role": "user", "content": "2+2?"}
CHAT = [QUESTION, {"role": "assistant", "content": "Four."}]


def texts_of(data):
    """Each sample's text, and the text of its counted tokens."""
    batch, decode = whole(data.train), data.pretrained.tokenizer.decode
    rows = zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True)
    return [(decode(ids[real == 1]), decode(labels[labels != -100])) for ids, real, labels in rows]


def train(pool, folder, model, records, steps, **data):
    source = write_records(folder / "a.jsonl", records)
    job = {
        "model": model,
        "data": {"train": source, "val": source, **data},
        "optimizer": {"lr": 1e-2},
        "train": {"steps": steps, "batch_size": 2, "eval_every": None},
        "precision": {"mode": "fp32"},
        "distributed": {"workers": 1},
    }
    return pool.train(job, folder / "run")


def export(run, out, merge=False):
    return export_pretrained(run.folder, load_weights(run.folder), out, torch.float32, merge)


@pytest.mark.parametrize("around", ["<bos> $A", "<bos> $A <eos>"])
def test_markers_that_a_text_has_already_are_not_added_again(tmp_path, around):
    model = {"hf": save_llama(tmp_path / "base", around=around)}
    texts = [{"text": text} for text in ("<bos>ab<eos>", "ab", "<bos>ab<eos>\n")]
    data = data_of(write_records(tmp_path / "a.jsonl", texts), model=model)
    assert [text for text, _ in texts_of(data)] == ["<bos>ab<eos>"] * 3
    source = write_records(tmp_path / "b.jsonl", [{"prompt": "<bos>a", "completion": "b<eos>"}])
    assert texts_of(data_of(source, model=model)) == [("<bos>ab<eos>", "b<eos>")]


def test_a_files_conversation_is_learnt_as_transformers_writes_it(tmp_path):
    model = {"hf": save_llama(tmp_path / "base", TEMPLATES["llama3"], around="<bos> $A")}
    tools = [{"type": "function", "function": {"name": "add"}}]

    def messages(arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
        wrong = {"role": "assistant", "content": "Nine.", "weight": 0}
        return [QUESTION, wrong, QUESTION, call, {"role": "tool", "content": "4"}, CHAT[1]]

    source = write_records(tmp_path / "a.jsonl", [{"messages": messages('{"a":2}'), "tools": tools}])
    data = data_of(source, model=model)
    written = data.pretrained.tokenizer.apply_chat_template(messages({"a": 2}), tools=tools, tokenize=False)
    assert texts_of(data) == [(written, '<call>add {"a": 2}</call><end>Four.<end>')]


def test_what_the_template_drops_is_counted_and_placed_from_the_cache_too(tmp_path):
    model = {"hf": save_llama(tmp_path / "base", TEMPLATES["phi"])}
    thinking = [QUESTION, CHAT[1] | {"reasoning_content": "Add."}]
    source = write_records(tmp_path / "a.jsonl", [{"messages": m} for m in (CHAT, thinking, thinking)])
    with pytest.raises(InputError, match=r"a\.jsonl:2: this record has reasoning that the chat template"):
        data_of(source, model=model)
    keys = {"model": model, "data": {"reading": {"dropped": "warn"}}}
    for _ in range(2):
        [note] = [note for note in data_of(source, **keys).notes if note.severity == "warning"]
        assert "2 of 3 records have reasoning that the chat template leaves out" in note.message
        assert note.message.endswith("a.jsonl:2.")


def test_a_misspelt_role_is_refused_with_its_line(tmp_path):
    model = {"hf": save_llama(tmp_path / "base", TEMPLATES["phi"])}
    records = [{"messages": CHAT}, {"messages": [*CHAT, QUESTION, CHAT[1] | {"role": "assistent"}]}]
    with pytest.raises(InputError, match=r'a.jsonl:2: message 4 has the role "assistent"'):
        data_of(write_records(tmp_path / "a.jsonl", records), model=model)


def test_an_export_stops_at_the_end_marker_that_it_was_taught(pool, tmp_path):
    model = {"hf": save_llama(tmp_path / "base")}
    run = train(pool, tmp_path, model, [{"messages": CHAT}] * 2, 40, chat_template=TEMPLATES["qwen2"])
    assert export(run, tmp_path / "out") == []
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, return_tensors="pt")
    reply = exported.generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == "Four.<end>"


@pytest.mark.parametrize("tied", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]])
def test_an_adapter_on_a_tied_weight_merges_to_the_runs_loss(pool, tmp_path, tied):
    base = save_llama(tmp_path / "base", TEMPLATES["qwen2"], tie_word_embeddings=True)
    run = train(
        pool,
        tmp_path,
        {"hf": base, "args": {"rms_norm_eps": 1e-3}, "lora": {"targets": ["v_proj", *tied]}},
        [{"messages": CHAT}] * 2,
        8,
    )
    arguments, stop = export(run, tmp_path / "adapter")
    assert "rms_norm_eps=0.001" in arguments and "stop at <end>" in stop
    assert export(run, tmp_path / "merged", merge=True) == []
    for folder in ("adapter", "merged"):  # a server that runs as another user must read the weights too
        assert len({file.stat().st_mode for file in (tmp_path / folder).iterdir() if file.is_file()}) == 1
    batch = whole(data_of(tmp_path / "a.jsonl", model={"hf": base}).train)
    load = transformers.AutoModelForCausalLM.from_pretrained
    for model in (
        load(tmp_path / "merged"),
        peft.PeftModel.from_pretrained(load(base, rms_norm_eps=1e-3), tmp_path / "adapter"),
    ):
        assert model(**batch).loss.item() == pytest.approx(run.metrics["val_loss"], abs=1e-5)


@pytest.mark.parametrize("boundary", ["no labels", "masked", "counted"])
def test_documents_that_a_user_has_packed_do_not_attend_to_each_other(tmp_path, boundary):
    source = write_records(tmp_path / "a.jsonl", [{"text": "ab"}])
    _, built, objective = everything_of(source, model={"hf": save_llama(tmp_path / "base")})
    rows, samples, summed, count = [[[5, 6, 7], [8, 9]], [[10, 11], [12, 13, 14], [15, 16]]], [], 0, 0
    for documents in rows:
        tokens = [token for document in documents for token in document]
        positions = [at for document in documents for at in range(len(document))]
        labels = [t if at or boundary == "counted" else -100 for t, at in zip(tokens, positions, strict=True)]
        sample = {"input_ids": tokens, "position_ids": positions, "attention_mask": [1] * len(tokens)}
        samples.append(sample | ({} if boundary == "no labels" else {"labels": labels}))
        logits = torch.cat([built.module(torch.tensor([document])).logits[0] for document in documents])
        summed += torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(labels[1:]), reduction="sum")
        count += sum(label != -100 for label in labels[1:])
    output = objective.train(built.module, PadTokens(0, own_step=False)(samples), 2)
    assert (output.loss.item(), float(output.weight)) == pytest.approx((summed.item() / count, count))
