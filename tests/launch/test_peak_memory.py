import pytest

PREVIEW = """
def preview(model, folder, step):
    import atexit
    torch.ones(300 << 20, dtype=torch.uint8)
    atexit.register(lambda: Path("status").write_text(Path("/proc/self/status").read_text()))
"""


def test_the_reported_peak_is_the_kernels_though_it_comes_after_the_last_step(project):
    with (project.folder / "job.py").open("a") as job:
        job.write(PREVIEW)
    project.train("preview=job.py:preview", "train.epochs=1")
    kernels = int((project.folder / "status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    assert project.report()["workers"][0]["peak_memory_bytes"] == pytest.approx(kernels, rel=0.02)
