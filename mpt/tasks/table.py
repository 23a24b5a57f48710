"""The tasks, and the choice among them. A new task is one file in this package and one entry here."""

import operator

from mpt.config import Config, ModelConfig
from mpt.data.pretrained import Pretrained
from mpt.data.record_set import RecordSet
from mpt.data.records.kinds import Kind
from mpt.data.source import Source
from mpt.errors import InputError
from mpt.tasks.causal_lm import CausalLM
from mpt.tasks.classification import Classification, labels_of
from mpt.tasks.dpo import DPO
from mpt.tasks.embedding import Embedding
from mpt.tasks.image_classification import ImageClassification
from mpt.tasks.multi_label import MultiLabel
from mpt.tasks.own_model import OwnModel
from mpt.tasks.regression import Regression
from mpt.tasks.seq2seq import Seq2Seq
from mpt.tasks.task import Task
from mpt.tasks.token_classification import TokenClassification
from mpt.tasks.vision_language import VisionLanguage

# Records go to the first of these that takes their kind, claims them, and suits the model.
TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (
        VisionLanguage,
        CausalLM,
        Seq2Seq,
        MultiLabel,
        Regression,
        Classification,
        TokenClassification,
        ImageClassification,
        DPO,
        Embedding,
        OwnModel,
    )
}
OWN_STEP = (
    "from a target, with a Dataset of your own:\n"
    "  model: net.py:load    # returns the model from from_pretrained\n"
    "  step: net.py:step     # step(model, batch) returns model(**batch).loss\n"
    "model.lora and `mpt export` work there too."
)


def _named(model: ModelConfig) -> str:
    return CausalLM.name if model.name == "gpt" else model.task


def tasks_for(pretrained: Pretrained | None) -> list[type[Task]]:
    """The tasks that learn from records and can train this model. Raises if there is none."""
    found = [task for task in TASKS.values() if task.kinds and task.refusal(pretrained) is None]
    if pretrained is not None and not found:
        raise InputError(
            f"model.hf: {pretrained.name} is a {pretrained.config.model_type} model, and mpt has no task for "
            f"that kind. Train it {OWN_STEP}"
        )
    return found


def kinds_for(model: ModelConfig, pretrained: Pretrained | None) -> list[Kind]:
    """The kinds of record that the named task takes, or else any task that can train this model."""
    if model.dpo is not None:
        return ["preference"]
    tasks = tasks_for(pretrained)
    return [
        kind for task in (tasks if _named(model) == "auto" else [TASKS[_named(model)]]) for kind in task.kinds
    ]


def likeliest_task(model: ModelConfig, pretrained: Pretrained) -> type[Task]:
    """Return the task that the config names, or else the usual one for this model, with no data to go by."""
    usual = next(task for task in tasks_for(pretrained) if task.claims(None))
    return choose_task(model, pretrained, usual.kinds[0])


def kind_of_samples(train: Source, pretrained: Pretrained) -> Kind:
    """Return the kind of record that the samples of a user's Dataset stand for."""
    if tasks_for(pretrained)[0] is ImageClassification:
        return "image"
    labels = next(labels_of(train, 1))
    return "labelled" if labels is not None and labels.ndim == 1 else "completion"


def refuse_idle_keys(config: Config, task: Task) -> None:
    """Refuse the config keys that only other tasks have a use for."""
    others = {key for other in TASKS.values() for key in other.own_keys} - set(task.own_keys)
    for key in (*(["loss"] if task.own_loss else []), *sorted(others)):
        if operator.attrgetter(key)(config) is not None:
            raise InputError(f"{key} does nothing for the task {task.name}. Remove it.")


def choose_task(
    model: ModelConfig, pretrained: Pretrained | None, kind: Kind | None, records: RecordSet | None = None
) -> type[Task]:
    """Return the task that the config names, or else the first that takes these records and this model."""
    if (named := _named(model)) != "auto":
        fitting = [TASKS[named]]
    else:
        fitting = [task for task in TASKS.values() if kind in task.kinds and task.claims(records)]
    for task in fitting or [OwnModel]:
        if task.refusal(pretrained) is None:
            return task
    task, needed = fitting[0], fitting[0].refusal(pretrained)
    if pretrained is None:
        raise InputError(
            f"data: {task.takes} are for the task {task.name}, which needs {needed} in model.hf."
        )
    raise InputError(
        f"model.hf: {pretrained.name} is a {pretrained.config.model_type} model, not {needed}, which "
        f"the task {task.name} needs. It suits these tasks and data:"
        + "".join(f"\n  {other.name}: {other.takes}" for other in tasks_for(pretrained))
        + f"\nFor anything else, such as masked language modelling, train it {OWN_STEP}"
    )
