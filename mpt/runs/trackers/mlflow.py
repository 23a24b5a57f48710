"""`log.mlflow`: a run's events in MLflow."""

import importlib.util
import os
import re

import mlflow
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from mpt.config.log import Mlflow
from mpt.runs.compare import flatten
from mpt.runs.events import Event, Status
from mpt.runs.trackers import TrackedRun
from mpt.runs.trackers.scalars import TaggedScalars

_STATUSES = {"completed": "FINISHED", "interrupted": "KILLED"}


class MlflowTracker:
    def __init__(self, run: TrackedRun) -> None:
        settings = run.log.mlflow if isinstance(run.log.mlflow, Mlflow) else Mlflow.model_validate({})
        uri = settings.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        if uri is None and importlib.util.find_spec("sqlalchemy") is None:
            uri = "mlruns"  # mlflow-skinny cannot open MLflow's default, a SQLite file
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        self._client = mlflow.MlflowClient(uri)
        self.id: str = self._reopen(run.id) or self._create(run, settings.experiment)
        self._scalars = TaggedScalars()

    def write(self, event: Event) -> None:
        metrics = [
            Metric(_allowed(tag), value, int(row.time * 1000), row.step)
            for row in self._scalars.rows(event)
            for tag, value in row.values.items()
        ]
        if metrics:
            self._client.log_batch(self.id, metrics)

    def close(self, status: Status) -> None:
        self._client.set_terminated(self.id, _STATUSES.get(status, "FAILED"))

    def _reopen(self, run_id: str | None) -> str | None:
        """`run_id`, if this store has such a run."""
        try:
            if run_id:
                self._client.update_run(run_id, status="RUNNING")
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return run_id

    def _create(self, run: TrackedRun, experiment: str | None) -> str:
        name = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        if found := self._client.get_experiment_by_name(name):
            experiment_id = found.experiment_id
        else:
            experiment_id = self._client.create_experiment(name)
        run_id = self._client.create_run(experiment_id, run_name=run.config.name).info.run_id
        settings = flatten(run.config.model_dump(mode="json"))
        self._client.log_batch(
            run_id, params=[Param(_allowed(k), str(v)) for k, v in settings if v is not None]
        )
        return run_id


def _allowed(name: str) -> str:
    """MLflow refuses a whole batch for one name such as `recall@5`."""
    return re.sub(r"[^/\w.\- ]", "_", name.replace("@", "_at_"))
