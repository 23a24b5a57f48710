import subprocess
import sys


def test_a_worker_starts_without_the_imports_that_take_seconds():
    slow = {"torch._dynamo", "torch.distributed.fsdp", "sympy", "transformers"}
    code = f"import sys, mpt.training.run; print(*{slow} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not done.stdout.split()
