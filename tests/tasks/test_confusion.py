import html
import re

import pytest
import torch

from mpt.runs.load import load_run
from mpt.runs.reports.html_report import run_page
from mpt.tasks.confusion import BY_CLASS, CONFUSION, count_classes, macro_f1
from mpt.tasks.prediction import Sampling
from mpt.tasks.trained import load_trained
from tests.support import fine_tunes, tiny_hf

sklearn = pytest.importorskip("sklearn.metrics")


@pytest.mark.parametrize("classes", [4, 60])
def test_counts_summed_over_batches_give_scikit_learns_f1(classes):
    torch.manual_seed(0)
    scores, labels = torch.randn(40, classes), torch.randint(3, (40,))
    labels[:2] = -100
    halves = [count_classes(scores[part], labels[part]) for part in (slice(15), slice(15, 40))]
    expected = sklearn.f1_score(labels[2:], scores.argmax(1)[2:], average="macro")
    assert macro_f1(sum(half[BY_CLASS] for half in halves)) == pytest.approx(expected)
    assert (CONFUSION in halves[0]) == (classes == 4)


def test_the_report_shows_the_matrix_of_the_last_validation_with_names_as_text(pool, tmp_path, bert):
    names = ["<b>cat</b>", "dog", "none"]
    records = [
        {"text": text, "label": names[0 if "cat" in text else 1 if "dog" in text else 2]}
        for text in tiny_hf.sentences(40)
    ]
    job = fine_tunes.records_job(tmp_path, {"hf": bert}, records[:24], records[24:])
    run = pool.train(job | {"ema": {"decay": 0.99}}, tmp_path / "run")
    trained = load_trained(run.folder)
    predicted = [row["prediction"] for row in trained.task.predict(trained.model, records[24:], Sampling())]
    counts = sklearn.confusion_matrix([record["label"] for record in records[24:]], predicted, labels=names)
    assert run.events("validated")[-1]["confusion"] == {"classes": names, "counts": counts.tolist()}
    table = re.search(r'(?s)<table class="confusion">.*?</table>', run_page(load_run(run.folder)))[0]
    assert list(map(int, re.findall(r'%">(\d+)</td>', table))) == counts.flatten().tolist()
    assert html.escape(names[0]) in table and names[0] not in table
