"""What `mpt devices` prints."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from mpt.devices.survey import DeviceReport, Survey
from mpt_cli.views.terminal import make_console

_LABELS = {"tf32": "TF32", "multi_gpu": "several GPUs", "cuda_graphs": "CUDA graphs"}


def print_survey(found: Survey) -> None:
    console = make_console()
    build = found.torch
    runtime = f"CUDA {build.cuda}" if build.cuda else f"ROCm {build.hip}" if build.hip else "CPU only"
    driver = f", NVIDIA driver {found.driver}" if found.driver else ""
    console.print(f"torch {build.version} ({runtime}){driver}\n")
    for report in found.devices:
        _print_device(console, report)
    for line in found.advice:
        console.print(line, soft_wrap=True)


def _print_device(console: Console, report: DeviceReport) -> None:
    if report.threads:
        detail = f"{report.threads} core{'s' if report.threads > 1 else ''}"
    else:
        detail = f"compute capability {report.compute_capability}"
    memory = f"{report.memory_bytes / 2**30:.1f} GiB"
    console.print(f"{report.device}  {report.name}, {detail}, {memory}", style="bold")
    if report.problem:
        console.print(f"  Unusable: {report.problem}\n", style="red", soft_wrap=True)
        return

    table = Table.grid(padding=(0, 2))
    for name, capability in report.capabilities.items():
        colour = {"no": "dim", "emulated": "yellow"}.get(capability.support, "green")
        label = _LABELS.get(name, name.replace("_", " "))
        table.add_row(label, Text(capability.support, style=colour), Text(capability.hint, style="dim"))
    console.print(Padding.indent(table, 2))
    speeds = ", ".join(f"{name} {rate:,.{int(rate < 100)}f}" for name, rate in report.matmul_gflops.items())
    for line in (f"Matmul, in GFLOP/s: {speeds or 'not measured'}", *report.advice):
        console.print(f"  {line}", soft_wrap=True)
    console.print()
