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


def choose_task(model: ModelConfig, pretrained: Pretrained | None, kind: Kind | None) -> type[Task]:
    """The task that the config names, or else the first that takes this kind of record and this model."""
    named = CausalLM.name if model.name == "gpt" else model.task
    fitting = [TASKS[named]] if named != "auto" else [task for task in TASKS.values() if kind in task.kinds]
    for task in fitting or [OwnModel]:
        if task.refusal(pretrained) is None:
            return task
    raise InputError(f"model.hf: {fitting[0].refusal(pretrained)}")
