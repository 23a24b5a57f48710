"""The tasks, and the choice among them. A new task is one file in this package and one entry here."""

from mpt.config import ModelConfig
from mpt.data.pretrained import Pretrained
from mpt.data.records.kinds import Kind
from mpt.errors import InputError
from mpt.tasks.causal_lm import CausalLM
from mpt.tasks.classification import Classification
from mpt.tasks.dpo import DPO
from mpt.tasks.embedding import Embedding
from mpt.tasks.image_classification import ImageClassification
from mpt.tasks.own_model import OwnModel
from mpt.tasks.seq2seq import Seq2Seq
from mpt.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (CausalLM, Classification, Seq2Seq, ImageClassification, DPO, Embedding, OwnModel)
}


def _named(model: ModelConfig) -> str:
    return CausalLM.name if model.name == "gpt" else model.task


def tasks_for(pretrained: Pretrained | None) -> list[type[Task]]:
    """The tasks that learn from records and can train this model. Raises if there is none."""
    found = [task for task in TASKS.values() if task.kinds and task.refusal(pretrained) is None]
    if pretrained is not None and not found:
        raise InputError(
            f"model.hf: {pretrained.name} is a {pretrained.config.model_type} model, and mpt has no task for "
            "that kind. Train it from a target, with a Dataset of your own:\n"
            "  model: net.py:load    # returns the model from from_pretrained\n"
            "  step: net.py:step     # step(model, batch) returns model(**batch).loss\n"
            "model.lora and `mpt export` work there too."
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


def choose_task(model: ModelConfig, pretrained: Pretrained | None, kind: Kind | None) -> type[Task]:
    """The task that the config names, or else the first that takes this kind of record and this model."""
    named = _named(model)
    fitting = [TASKS[named]] if named != "auto" else [task for task in TASKS.values() if kind in task.kinds]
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
    )
