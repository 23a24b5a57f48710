import errno

import pytest

from mpt.checkpoint import store
from mpt.checkpoint.atomic_folder import DRAFT, atomic_folder
from mpt.checkpoint.destination import refuse_overwrite
from mpt.errors import InputError, MptError
from mpt.runs.folder import RunFolder


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("error", "raised"), [(OSError(errno.ENOSPC, "full"), MptError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_folder_is_whole_or_absent_and_the_retry_works(tmp_path, exists, error, raised):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with pytest.raises(raised), atomic_folder(out) as draft:
        (draft / "config.json").touch()
        raise error
    assert list(tmp_path.rglob("*")) == [out] * exists
    with atomic_folder(out) as draft:
        (draft / "config.json").touch()
        assert not (out / "config.json").exists()
    assert sorted(tmp_path.rglob("*")) == [out, out / "config.json"]


def test_what_a_killed_export_left_neither_blocks_nor_joins_the_next(tmp_path):
    out = tmp_path / "out"
    (out / DRAFT).mkdir(parents=True)
    (out / DRAFT / "half.safetensors").touch()
    refuse_overwrite(RunFolder(tmp_path / "run"), out, "pretrained", force=False)
    with atomic_folder(out) as draft:
        (draft / "config.json").touch()
    assert [path.name for path in out.iterdir()] == ["config.json"]


def test_a_run_without_checkpoints_says_so_for_latest(tmp_path):
    with pytest.raises(InputError, match=r"has no checkpoint yet$"):
        store.read_named(tmp_path / "checkpoints", "latest", lambda path: path)
