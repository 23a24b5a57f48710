"""The two files that a check of the GPUs leaves: Markdown to paste into a bug report, and JSON."""

import dataclasses
import platform
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks.gpu_check.session import Result
from mpt.devices.inventory import Inventory
from mpt.runs.folder import replacing
from mpt.runs.reports.json_report import strict_json


@dataclass
class Report:
    inventory: Inventory
    rehearsal: bool
    results: dict[str, Result]

    @property
    def passed(self) -> bool:
        statuses = {result.status for result in self.results.values()}
        return "passed" in statuses and statuses <= {"passed", "skipped"}

    @property
    def verdict(self) -> str:
        counts = Counter(result.status for result in self.results.values())
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        caveat = " This was a rehearsal on the CPU, and says nothing of any GPU." if self.rehearsal else ""
        return f"{'Passed' if self.passed else 'Failed'}: {tally}.{caveat}"

    def write(self, folder: Path) -> None:
        """Write gpu-check.md and gpu-check.json, with `~` for the user's home folder."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in (("gpu-check.md", self._markdown()), ("gpu-check.json", self._json())):
            with replacing(folder / name) as draft:
                draft.write_text(text.replace(f"{Path.home()}/", "~/"), encoding="utf-8")

    def _machine(self) -> dict[str, str]:
        build = self.inventory.build
        gpus = [
            f"{gpu.name} ({gpu.memory_bytes / 2**30:.0f} GiB, sm_{''.join(map(str, gpu.compute_capability))})"
            for gpu in self.inventory.gpus
        ]
        return {
            "gpus": ", ".join(gpus) or "none",
            "driver": self.inventory.driver or "unknown",
            "torch": f"{build.version} (CUDA {build.cuda}, HIP {build.hip})",
            "mpt": version("mpt-train"),
            "python": platform.python_version(),
            "system": platform.platform(),
        }

    def _json(self) -> str:
        checks = [{"name": name, **dataclasses.asdict(result)} for name, result in self.results.items()]
        whole = {"passed": self.passed, "rehearsal": self.rehearsal, "machine": self._machine()}
        return strict_json({**whole, "checks": checks}) + "\n"

    def _markdown(self) -> str:
        lines = ["# mpt gpu-check", "", self.verdict, ""]
        lines += [f"- {name}: {value}" for name, value in self._machine().items()]
        lines += ["", "| check | result | mpt against the reference | seconds |", "|---|---|---|---|"]
        for name, result in self.results.items():
            summary = " ".join(result.summary.split()).replace("|", r"\|")
            lines.append(f"| {name} | {result.status} | {summary} | {result.seconds:g} |")
        for name, result in self.results.items():
            if result.output:
                lines += ["", f"## {name}", "", *(f"    {line}" for line in result.output.splitlines())]
        return "\n".join(lines) + "\n"
