"""The table of checks. Add a GPU path with one line in CHECKS, or with a test that is marked `cuda`."""

import dataclasses
import json
from xml.etree import ElementTree

from benchmarks.gpu_check.fine_tune import fine_tune
from benchmarks.gpu_check.session import OUTPUT_KEPT, Check, Result, Session
from benchmarks.gpu_check.training import Training
from mpt.distributed.probe import Probe


def parity(session: Session) -> Result:
    found = [
        check
        for device in session.devices
        for check in json.loads(
            session.mpt("parity", "--backend", device, "--repeats", 1, "--json", allow_failure=True)
        )["checks"]
    ]
    failed = [check for check in found if not check["passed"]]
    summary = f"{len(found) - len(failed)} of {len(found)} agree with float64"
    output = "\n".join(map(json.dumps, failed))[:OUTPUT_KEPT]
    return Result("passed" if found and not failed else "failed", summary, output=output)


def nccl_alone(session: Session) -> Result:
    backend = "gloo" if session.rehearsal else "nccl"
    probe = Probe(backend, session.devices[0], 0, 1, "alone", str(session.new_path()))
    session.python("-m", "mpt.distributed.probe", json.dumps(dataclasses.asdict(probe)))
    return Result("passed", f"{backend} summed and broadcast correctly")


def cuda_tests(session: Session) -> Result:
    path = session.new_path(".xml")
    options = ["-m", "cuda", "-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={path}"]
    output = session.python("-m", "pytest", *options, limit=300, allow_failure=True)
    if not path.exists():
        return Result("failed", "pytest did not run; `scripts/setup dev` installs it", output=output)
    suite = next(ElementTree.parse(path).iter("testsuite"))
    counts = {name: int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")}
    failed = counts["failures"] + counts["errors"]
    passed = counts["tests"] - failed - counts["skipped"]
    summary = f"{passed} passed, {failed} failed, {counts['skipped']} skipped"
    if passed and not failed:
        return Result("passed", summary, counts)
    if session.rehearsal and counts["skipped"] and not failed:
        return Result("skipped", summary, counts)
    return Result("failed", summary, counts, output[-OUTPUT_KEPT:])


# The Llama's state takes 1.1 GiB, which the second worker cannot hold.
CAPS = ("distributed.workers.0.memory=2GiB", "distributed.workers.1.memory=1GiB")
STREAMING = ("distributed.offload=frozen", "distributed.workers.0.streamed_blocks=4")
STAGES = ("distributed.sharding=pipeline", "train.micro_batch_size=2")

# Those that say the most come first, in case a slow card runs out of time.
CHECKS = [
    Check("parity", parity),
    Check("NCCL in a group of one", nccl_alone),
    Check("CUDA tests", cuda_tests),
    Check("llama bf16", Training("llama", "bf16")),
    Check("llama fp16", Training("llama", "fp16")),
    Check("llama fp32", Training("llama", "fp32")),
    Check("resnet bf16", Training("resnet", "bf16")),
    Check("resnet fp16", Training("resnet", "fp16")),
    Check("resnet fp32", Training("resnet", "fp32")),
    Check("sharding: pipeline", Training("llama", "half", workers=2, overrides=STAGES)),
    Check("offload: frozen", Training("half_frozen_llama", "half", overrides=STREAMING)),
    Check("two workers on one card", Training("llama", "half", workers=2, one_card=True)),
    Check("every card, against DDP", Training("llama", "half", workers="all")),
    Check("sharding: optimizer, planned under caps", Training("llama", "half", workers=2, overrides=CAPS)),
    Check("offload: optimizer", Training("llama", "half", overrides=("distributed.offload=optimizer",))),
    Check("sharding: full", Training("llama", "half", workers=2, overrides=("distributed.sharding=full",))),
    Check("offload: weights", Training("llama", "half", overrides=("distributed.offload=weights",))),
    Check("LoRA against Trainer and TRL", fine_tune),
]
