"""The tasks, and the choice among them. A new task is one file in this package and one entry here."""

from mpt.config import ModelConfig
from mpt.data.pretrained import Pretrained
from mpt.data.records import Kind
from mpt.errors import InputError
from mpt.tasks.causal_lm import CausalLM
from mpt.tasks.classification import Classification
from mpt.tasks.own_model import OwnModel
from mpt.tasks.task import Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (CausalLM, Classification, OwnModel)}


def _named(model: ModelConfig) -> str:
    return CausalLM.name if model.name == "gpt" else model.task


def kinds_for(model: ModelConfig, pretrained: Pretrained | None) -> list[Kind]:
    """The kinds of record that the named task takes, or else any task that can train this model."""
    if _named(model) != "auto":
        return list(TASKS[_named(model)].kinds)
    return [kind for task in TASKS.values() if task.refusal(pretrained) is None for kind in task.kinds]


def choose_task(model: ModelConfig, pretrained: Pretrained | None, kind: Kind | None) -> type[Task]:
    """The task that the config names, or else the first that takes this kind of record and this model."""
    named = _named(model)
    fitting = [TASKS[named]] if named != "auto" else [task for task in TASKS.values() if kind in task.kinds]
    for task in fitting or [OwnModel]:
        if task.refusal(pretrained) is None:
            return task
    raise InputError(f"model.hf: {fitting[0].refusal(pretrained)}")
