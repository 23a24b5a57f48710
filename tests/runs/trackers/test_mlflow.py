import socket

import pytest

from tests.support.scripted_run import falling


@pytest.fixture
def read_runs(tmp_path, monkeypatch):
    def read(experiment):
        import mlflow

        monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        client = mlflow.MlflowClient(str(tmp_path / "store"))
        return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])

    return read


def test_a_resumed_run_goes_on_in_the_same_mlflow_run(scripted, track, read_runs):
    settings = {"tracking_uri": "store", "experiment": "mine"}
    scripted.start().train(20)
    assert track("interrupted", mlflow=settings) == []
    scripted.start(step=20).train(40).validate(1.5, **{"val_recall@5": 0.5})
    assert track(mlflow=settings) == []
    client, (run,) = read_runs("mine")
    assert (run.info.status, run.data.params["optimizer.lr"]) == ("FINISHED", "0.001")
    history = [(each.step, each.value) for each in client.get_metric_history(run.info.run_id, "train/loss")]
    assert sorted(history) == [(step, falling(step)) for step in range(1, 41)]
    assert (run.data.metrics["val/loss"], run.data.metrics["val/recall_at_5"]) == (1.5, 0.5)


@pytest.mark.long
def test_a_server_that_is_down_gets_a_warning_and_the_rows_go_out_at_the_resume(
    scripted, track, read_runs, monkeypatch
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    scripted.start().train(20)
    with socket.socket() as closed:  # bound and not listening, so it refuses
        closed.bind(("127.0.0.1", 0))
        (warning,) = track(mlflow={"tracking_uri": f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"})
    assert warning.startswith("log.mlflow: MlflowException") and "hunter2" not in warning
    track(mlflow={"tracking_uri": "store"})
    client, (run,) = read_runs("Default")
    assert len(client.get_metric_history(run.info.run_id, "train/loss")) == 20
