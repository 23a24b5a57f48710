"""Putting a run folder back as it was, after a launch that was refused or never trained."""

import contextlib
import os
import shutil
from pathlib import Path

from mpt.checkpoint.durable import atomic_file
from mpt.launch.run_folder.claim import Claim, owned_paths


class FolderSnapshot:
    """Remembers what a launch can change before its first step: sizes, small files and the final weights."""

    def __init__(self, claim: Claim) -> None:
        self._claim, self._folder = claim, claim.folder
        folder = claim.folder
        extra = (folder.log(0).parent, folder.thinned, folder.trace(0).parent, folder.previews(0).parent)
        self._absent = [path for path in (*owned_paths(folder), *extra) if not path.exists()]
        self._absent += [] if claim.resumed else [folder.lock]
        rewritten = (folder.config, folder.report, folder.report_html, folder.thinned, folder.model_spec)
        self._contents = {
            path: path.read_bytes() for path in (*rewritten, folder.listed_files) if path.exists()
        }
        weights = [path for path in (folder.model, folder.ema) if path.exists()]
        self._stats = {path: path.stat() for path in (*self._appended_files(), *self._contents, *weights)}

    def restore(self) -> None:
        if self._claim.created:
            shutil.rmtree(self._folder.path, ignore_errors=True)
            for parent in self._claim.created[1:]:
                with contextlib.suppress(OSError):
                    parent.rmdir()
            return
        for path in self._appended_files():
            if path in self._stats:
                os.truncate(path, self._stats[path].st_size)
            else:
                path.unlink()
        for path in self._absent:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        for path, content in self._contents.items():
            if path.read_bytes() != content:
                with atomic_file(path) as file:
                    file.write(content)
        self._restore_final_weights()
        for path, stat in self._stats.items():
            with contextlib.suppress(OSError):  # only a file's owner may set its times
                os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    def _restore_final_weights(self) -> None:
        """Workers that train past an earlier end have renamed its weights to `NAME-step-N`."""
        for path in (self._folder.model, self._folder.ema):
            for renamed in path.parent.glob(f"{path.stem}-step-*") if path in self._stats else ():
                if not path.exists() and os.path.samestat(renamed.stat(), self._stats[path]):
                    renamed.replace(path)

    def _appended_files(self) -> list[Path]:
        logs = self._folder.log(0).parent
        return [*self._folder.launcher_events.parent.glob("*.jsonl"), *logs.glob("rank*.log")]
