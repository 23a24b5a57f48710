"""What a run says of its gain: the validation at step 0, and a generating model's answers."""

import html
import json
import shlex

import pytest

from mpt.runs import events
from mpt.runs.findings import find_all
from mpt.runs.folder import RunFolder
from mpt.runs.load import load_run
from mpt.runs.next_commands import next_commands
from mpt.runs.reports.write import write_reports
from mpt.tasks.prediction import Sampling
from mpt.tasks.trained import load_trained
from tests.support.building import data_of, whole
from tests.support.chat_templates import TEMPLATES, save_llama
from tests.support.sandbox import close_run
from tests.support.scripted_run import ScriptedRun
from tests.support.tiny_hf import write_records


def test_a_chat_fine_tune_reports_its_start_its_answers_and_what_to_try(pool, tmp_path):
    transformers = pytest.importorskip("transformers")
    base = save_llama(tmp_path / "base", TEMPLATES["qwen2"])
    question, answer = {"role": "user", "content": "<i>?"}, {"role": "assistant", "content": "<b>!"}
    source = write_records(tmp_path / "a.jsonl", [{"messages": [question, answer]}] * 2)
    job = {
        "name": "tutor",
        "model": {"hf": base},
        "data": {"train": source, "val": source},
        "optimizer": {"lr": 1e-2},
        "train": {"steps": 40, "batch_size": 2, "eval_every": None, "eval_at_start": True},
        "precision": {"mode": "fp32"},
        "distributed": {"workers": 2},
    }
    trained = pool.train(job, tmp_path / "my run")
    close_run(trained, "completed", 0)
    folder, run = RunFolder(trained.folder), load_run(trained.folder)
    write_reports(folder)

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    data = data_of(source, model={"hf": base})
    report = json.loads(folder.report.read_bytes())
    assert report["initial"]["val_loss"] == pytest.approx(model(**whole(data.train)).loss.item(), rel=1e-5)
    assert report["best"]["step"] == 40

    tokenizer = data.pretrained.tokenizer
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
    first = model.generate(**prompt, max_new_tokens=3)[0, -3:]
    [before], [after] = run.answers_before.answers, run.answers_after.answers
    assert before.text.startswith(tokenizer.decode(first).rstrip("\ufffd"))
    assert (after.text, after.reference) == ("<b>!", "<b>!") and before.text != after.text
    page = folder.report_html.read_text("utf-8")
    assert page.count(f"<td>{html.escape('<b>!')}</td>") == 2 and "<i>?" not in page

    path = str(trained.folder)
    assert list(map(shlex.split, next_commands(run))) == [
        ["mpt", "chat", path],
        ["mpt", "export", path, "tutor-model"],
    ]


def test_after_an_early_stop_the_report_has_the_best_weights_answers_with_their_special_tokens(
    pool, tmp_path
):
    pytest.importorskip("transformers")
    base = save_llama(tmp_path / "base")

    def source(name, completion):
        return write_records(tmp_path / name, [{"prompt": "a<end>b", "completion": completion}] * 2)

    job = {
        "model": {"hf": base},
        "data": {"train": source("a.jsonl", "<end>xyz"), "val": source("b.jsonl", "<end>123")},
        "optimizer": {"lr": 1e-2},
        "train": {"steps": 200, "batch_size": 2, "eval_every": 2, "early_stopping": {"patience": 8}},
        "precision": {"mode": "fp32"},
        "distributed": {"workers": 1},
    }
    run = load_run(pool.train(job, tmp_path / "run").folder)
    assert run.answers_after.step == run.best_validation().step == run.step - 16
    [answer] = run.answers_after.answers
    assert (answer.prompt, answer.reference) == ("a<end>b", "<end>123")
    last = load_trained(run.folder.path, "latest")
    assert last.task.predict(last.model, [{"prompt": "a<end>b"}], Sampling()) == [{"prediction": "<end>xyz"}]


@pytest.mark.parametrize(("last", "warned"), [(1.5, True), (0.9, False)])
def test_a_run_that_ends_worse_than_it_began_is_told_so(tmp_path, last, warned):
    script = ScriptedRun(tmp_path).start(total_steps=20).train(20)
    for step, loss in ((0, 1.0), (20, last)):
        script.workers.write(events.Validated(step=step, seconds=step, metrics={"val_loss": loss}))
    script.end()
    run = load_run(tmp_path)
    assert ("worse-than-start" in [finding.code for finding in find_all(run)]) == warned
    assert run.best_validation().step == 20
