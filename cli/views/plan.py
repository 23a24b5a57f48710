"""What `mpt plan` prints."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from rich.console import RenderableType

from mpt.memory.forecast import Forecast
from mpt.memory.planner.inputs import PlannedDevice
from mpt.runs import units
from mpt.worker.memory_plan import WorkerMemory
from mpt_cli.views.terminal import facts, make_console, show, table, text


def print_plan(forecast: Forecast) -> None:
    show(make_console(), *_plan(forecast))


def print_json(forecast: Forecast) -> None:
    decision = forecast.decision
    workers = zip(forecast.devices, decision.plan.workers, strict=True)
    value = {
        "fits": decision.fits,
        **{key: value for key, value in asdict(decision.plan).items() if key not in ("owners", "traced")},
        "workers": [{"device": device.name, **asdict(worker)} for device, worker in workers],
        "parameters": forecast.parameters,
        "trainable_parameters": forecast.trainable_parameters,
        "summary": decision.summary,
        "timing": decision.timing,
        "suggestions": decision.suggestions,
        "caveats": decision.caveats,
    }
    print(json.dumps(value, indent=2))


def _plan(forecast: Forecast) -> Iterator[RenderableType]:
    decision, plan = forecast.decision, forecast.decision.plan
    yield text("It fits.", "bold green") if decision.fits else text("It does not fit.", "bold red")
    total, trainable = units.count(forecast.parameters), units.count(forecast.trainable_parameters)
    yield facts(
        [
            ("model", f"{total} parameters, {'all' if total == trainable else trainable} trained"),
            ("sharding", plan.sharding),
            ("offload", plan.offload),
        ]
    )
    yield ""
    header = ["device", "precision", "memory", "estimated peak", "blocks", "state", "micro-batch"]
    yield table(header, map(_row, forecast.devices, plan.workers), left=2)
    if words := "\n".join(filter(None, [decision.message, *decision.caveats])):
        yield text(f"\n{words}")
    if decision.timing:
        yield text("These times use assumed speeds. A run measures the devices and the link.", "dim")


def _row(device: PlannedDevice, worker: WorkerMemory) -> list[str]:
    known = [device.name, "half" if device.half else "fp32", units.memory(worker.memory_bytes)]
    if not worker.used:
        return [*known, "left out", *[units.UNKNOWN] * 3]
    tokens = worker.micro_batch_tokens
    samples = units.plural(worker.micro_batch_size, "sample") if worker.micro_batch_size else "all"
    size = units.plural(tokens, "token") if tokens else samples
    blocks = f"{worker.blocks}" + (f" ({worker.streamed_blocks} streamed)" if worker.streamed_blocks else "")
    return [*known, units.memory(worker.peak_bytes), blocks, units.percent(worker.state_share), size]
