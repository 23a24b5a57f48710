"""Check mpt on this machine's GPUs, and write gpu-check.md and gpu-check.json. It needs no network."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check.checks import CHECKS
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.session import ROOT, Result, Session, run_checks
from mpt.devices.discovery import discover
from mpt.devices.support import gpu_native_precisions, why_no_gpus, why_unusable


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs", help="the folder for the two files")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="the checks whose names have one of these")
    parser.add_argument("--minutes", type=float, default=7.8, help="after this long, no check goes on")
    parser.add_argument(
        "--rehearse", action="store_true", help="try the script on the CPU, with small models"
    )
    options = parser.parse_args()
    for word in options.only or ():
        if not any(word in check.name for check in CHECKS):
            parser.error(f"no check has {word!r} in its name: {'; '.join(check.name for check in CHECKS)}")
    return options


def main() -> int:
    options = parse_arguments()
    deadline = time.monotonic() + 60 * options.minutes
    checks = [check for check in CHECKS if any(word in check.name for word in options.only or [""])]
    inventory = discover(refresh=True)
    unfinished = {check.name: Result("not run", "the script ended before it") for check in checks}
    report = Report(inventory, options.rehearse, unfinished)

    problems = {gpu: why_unusable(gpu, inventory.build) for gpu in inventory.gpus}
    gpus = [] if options.rehearse else [gpu for gpu, problem in problems.items() if problem is None]
    if not (gpus or options.rehearse):
        reason = "; ".join(filter(None, problems.values())) or why_no_gpus(inventory)
        report.results, checks = {"a usable GPU": Result("failed", reason)}, []
        print(f"No GPU can be checked: {reason}.", file=sys.stderr)
    halves = [gpu_native_precisions(gpu.compute_capability, gpu.amd_chip) for gpu in gpus]
    precisions = frozenset({"fp32"} | {"bf16", "fp16"}.intersection(*halves or [()]))

    # Written after each check, so that there is a report even if the machine goes down.
    report.write(options.out)
    with tempfile.TemporaryDirectory(prefix="mpt-gpu-check-") as folder:
        devices = [gpu.device for gpu in gpus] or ["cpu"]
        session = Session(devices, precisions, Path(folder), deadline, options.rehearse)
        for name, result in run_checks(checks, session):
            print(f"{result.status:8} {name}: {result.summary}", flush=True)
            report.results[name] = result
            report.write(options.out)
    print(f"{report.verdict}\nThe report is {options.out / 'gpu-check.md'}, with gpu-check.json beside it.")
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
