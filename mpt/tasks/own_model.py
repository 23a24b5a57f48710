"""A built-in model or your own, on a dataset or arrays: `loss(model(input), target)`, or your `step`."""

from mpt.data.record_set import RecordSet
from mpt.data.source import Source
from mpt.tasks.task import Task


class OwnModel(Task):
    name = "own-model"

    def encode(self, records: RecordSet) -> Source:
        raise records.refuse("this model was trained on tensors, not on records. Give arrays or a target")
