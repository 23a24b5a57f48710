import dataclasses

import pytest

from mpt.devices.advice import explain, precision_advice
from mpt.devices.backend import nccl_attempts, why_not_nccl
from mpt.devices.capabilities import cpu_capabilities, gpu_capabilities
from mpt.devices.errors import InitializationFailed, InvalidDevice, InvalidValue
from mpt.devices.inventory import Build, Gpu
from mpt.devices.selection import select_devices
from mpt.devices.support import cpu_native_precisions, gpu_native_precisions, has_kernels_for
from tests.support.hardware import (
    CPU_ONLY,
    CUDA_126,
    CUDA_130,
    GTX_1060,
    GTX_1660,
    RTX_4090,
    RTX_5060_TI,
    T4,
    host,
)

A_CARD = {"cards": ("Tesla T4",), "driver": "580.65.06"}


@pytest.mark.parametrize(
    ("capability", "architectures", "runs"),
    [
        ((6, 1), ["sm_60"], True),
        ((8, 0), ["sm_86"], False),
        ((9, 0), ["sm_86"], False),
        ((12, 0), ["sm_100"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((6, 1), ["compute_75"], False),
        ((10, 3), ["sm_100a"], False),
        ((10, 0), ["sm_100a"], True),
        ((10, 3), ["sm_100f"], True),
        ((12, 0), ["compute_100f"], False),
    ],
)
def test_binaries_run_within_a_generation_and_ptx_beyond(capability, architectures, runs):
    assert has_kernels_for(capability, architectures) is runs


def test_without_a_gpu_auto_and_counts_use_the_cpu_quietly():
    assert select_devices("auto", host(CPU_ONLY)) == (["cpu"], [])
    assert select_devices(3, host(CUDA_130)) == (["cpu"] * 3, [])
    assert select_devices("auto", host(CUDA_130, visible_devices="", **A_CARD)) == (["cpu"], [])


@pytest.mark.parametrize(
    ("build", "used", "skipped", "fix"),
    [
        (CUDA_130, "cuda:0", "GTX 1060", "CUDA 12.6 (`torch<2.15`)"),
        (CUDA_126, "cuda:1", "RTX 5060 Ti", "CUDA 13.0"),
    ],
)
def test_auto_skips_the_card_that_the_build_cannot_run(build, used, skipped, fix):
    devices, [warning] = select_devices("auto", host(build, RTX_5060_TI, GTX_1060))
    assert devices == [used]
    assert skipped in warning and fix in warning


def test_auto_warns_when_it_falls_back_to_the_cpu_beside_a_gpu():
    busy = dataclasses.replace(T4, failure="CUDA error: out of memory")
    for inventory, reason in [
        (host(CPU_ONLY, **A_CARD), "CPU-only"),
        (host(CUDA_130, busy), "out of memory"),
    ]:
        devices, [warning] = select_devices("auto", inventory)
        assert devices == ["cpu"] and reason in warning


def test_a_count_takes_one_gpu_a_worker_and_never_doubles_up():
    inventory = host(CUDA_130, GTX_1060, T4, RTX_4090)
    assert select_devices(2, inventory)[0] == ["cuda:1", "cuda:2"]
    with pytest.raises(InvalidDevice, match="3 workers need 3 GPUs"):
        select_devices(3, inventory)


def test_named_devices_may_mix_and_share():
    assert select_devices(["cuda", "CUDA:0", "cpu"], host(CUDA_130, T4)) == (["cuda:0", "cuda:0", "cpu"], [])


def test_an_amd_gpu_is_not_judged_by_nvidias_table():
    rocm = Build("2.13.0+rocm7.1", hip="7.1", architectures=("gfx90a",))
    assert select_devices("auto", host(rocm, Gpu(0, "MI210", (9, 0), 1, ""))) == (["cuda:0"], [])


@pytest.mark.parametrize(
    ("inventory", "kind", "reason"),
    [
        (host(CPU_ONLY), InvalidDevice, "no NVIDIA GPU was found"),
        (host(CPU_ONLY, **A_CARD), InvalidDevice, "has Tesla T4, but torch 2.13.0+cpu is a CPU-only build"),
        (host(CUDA_130, visible_devices="", **A_CARD), InvalidDevice, "hides every GPU"),
        (host(CUDA_130, visible_devices="7", **A_CARD), InvalidDevice, "'7' names no GPU"),
        (host(CUDA_130, cards=("a card",)), InvalidDevice, "driver is not loaded"),
        (host(CUDA_130, **A_CARD), InvalidDevice, "In a container"),
        (host(CUDA_130, failure="driver too old", **A_CARD), InitializationFailed, "driver too old"),
        (host(CUDA_130, T4, visible_devices="1"), InvalidDevice, "numbered from 0 within CUDA_VISIBLE"),
        (host(CUDA_130, T4, GTX_1060), InvalidDevice, "compute capability 6.1"),
    ],
)
def test_a_named_device_that_cannot_be_had_is_a_typed_error(inventory, kind, reason):
    with pytest.raises(kind) as caught:
        select_devices(["cpu", "cuda:1"], inventory)
    assert reason in str(caught.value)
    assert caught.value.exit_status == 2


@pytest.mark.parametrize("requested", [0, "all", [], ["gpu"], ["cuda:-1"], ["cuda:0,1"], ["mps"]])
def test_nonsense_is_an_invalid_value(requested):
    with pytest.raises(InvalidValue):
        select_devices(requested, host(CUDA_130, T4))


@pytest.mark.parametrize(
    ("identities", "backend"),
    [(["a", "b"], "nccl"), (["a", "b", "a"], "gloo"), (["a", None], "gloo"), ([None, None], "gloo")],
)
def test_nccl_needs_a_gpu_of_its_own_for_every_rank(identities, backend):
    assert (why_not_nccl(identities) is None) == (backend == "nccl")


def test_cards_on_two_builds_of_torch_sync_through_gloo():
    assert "same build" in why_not_nccl(["new", "old"], [CUDA_130.version, CUDA_126.version])
    assert why_not_nccl(["new", "old"], [CUDA_126.version] * 2) is None


P2P, SHM = "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"


@pytest.mark.parametrize(
    ("megabytes", "set_by_user", "attempts"),
    [(8192, [], [(), (P2P,), (P2P, SHM)]), (64, [], [(), (SHM,), (P2P, SHM)]), (8192, [P2P], [(), (SHM,)])],
    ids=["usual", "docker", "the-users-own"],
)
def test_nccl_is_tried_without_the_likeliest_culprit_first(megabytes, set_by_user, attempts):
    assert nccl_attempts(megabytes * 2**20, set_by_user) == attempts


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        (GTX_1060, ["emulated", "no", "no", "no"]),
        (GTX_1660, ["emulated", "no", "no", "yes"]),
        (T4, ["emulated", "no", "yes", "yes"]),
        (RTX_5060_TI, ["native", "yes", "yes", "yes"]),
    ],
)
def test_capabilities_follow_the_generation(gpu, expected):
    found = gpu_capabilities(gpu, host(CUDA_126, gpu), has_triton=True)
    assert [found[name].support for name in ("bf16", "tf32", "tensor_cores", "kernel_fusion")] == expected
    assert list(found) == list(cpu_capabilities(frozenset(), has_compiler=True))


def test_only_usable_gpus_count_as_several():
    for build, expected in [(CUDA_126, "yes"), (CUDA_130, "no")]:
        assert (
            gpu_capabilities(T4, host(build, T4, GTX_1060), has_triton=False)["multi_gpu"].support == expected
        )


@pytest.mark.parametrize(
    ("flags", "native"),
    [
        ({"avx512_f": True, "f16c": True, "avx512_bf16": False}, set()),
        ({"amx_bf16": True}, {"bf16"}),
        ({"fp16_arith": True, "bf16": True}, {"bf16", "fp16"}),
    ],
)
def test_a_cpus_half_types_are_native_only_with_arithmetic_instructions(flags, native):
    assert cpu_native_precisions(flags) == native


@pytest.mark.parametrize(
    ("inventory", "said"),
    [
        (host(CUDA_130, RTX_5060_TI, GTX_1060), "No official torch build runs both"),
        (host(CUDA_130, RTX_4090, GTX_1060), "A torch built for CUDA 12.6 (`torch<2.15`) runs all"),
        (host(CUDA_130, T4, cards=("a", "b", "c"), visible_devices="2"), "hides 2 of this machine's 3"),
        (host(CUDA_130, T4, RTX_4090), "splits each batch by measured speed"),
        (host(CPU_ONLY, **A_CARD), "Install a CUDA build"),
    ],
)
def test_the_usual_puzzles_are_explained(inventory, said):
    assert said in "\n".join(explain(inventory))


def test_matching_gpus_need_no_explanation():
    assert explain(host(CUDA_130, T4, T4)) == ["`workers: auto` uses cuda:0, cuda:1."]


@pytest.mark.parametrize(
    ("bf16", "fp16", "native", "start"),
    [
        (40, 42, {"bf16", "fp16"}, "bf16 matmuls run 4.0"),
        (50, 30, {"fp16"}, "fp16 matmuls run 3.0"),
        (5, 10.5, {"fp16"}, "Train in fp32"),
    ],
)
def test_advice_names_the_fastest_native_precision(bf16, fp16, native, start):
    assert precision_advice({"fp32": 10, "bf16": bf16, "fp16": fp16}, frozenset(native))[0].startswith(start)


@pytest.mark.parametrize(
    ("chip", "has_bf16"),
    [
        ("gfx906:sramecc+:xnack-", False),
        ("gfx90c", False),
        ("gfx1030", False),
        ("gfx90a:sramecc+:xnack-", True),
        ("gfx942", True),
        ("gfx1100", True),
    ],
)
def test_only_some_of_amds_chips_have_bf16(chip, has_bf16):
    assert ("bf16" in gpu_native_precisions((9, 0), chip)) == has_bf16
