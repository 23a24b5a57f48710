"""Resuming in a copy of a project, with real processes."""

import shutil

from tests.support import faulty
from tests.support.project import Project, assert_plain_loops_weights


def test_a_copy_runs_its_own_code_and_a_failed_resume_changes_nothing(project, tmp_path):
    project.train("train.epochs=1")
    copy = Project(tmp_path / "copy")
    shutil.copytree(project.folder, copy.folder, dirs_exist_ok=True)
    before = copy.contents()

    copy.order(faulty.crash, step=8)
    output = copy.resume("train.epochs=3", status=1).output
    assert "my own [/bold] mistake" in output and "is as it was" in output
    assert "changed since" not in output
    assert copy.contents() == before

    with (copy.folder / "job.py").open("a") as job:
        job.write("print('the copy speaks')\n")
    output = copy.resume("train.epochs=3").output
    assert "the copy speaks" in output and "warning: job.py changed since" in output
    assert str(project.folder) not in (copy.run / "config.yaml").read_text()
    assert_plain_loops_weights(copy.weights())
