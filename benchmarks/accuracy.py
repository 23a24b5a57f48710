"""Fashion-MNIST test accuracy of configs/fashion-cnn.yaml under each policy and precision."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

MPT = Path(sys.executable).with_name("mpt")
CONFIG = Path(__file__).parents[1] / "configs" / "fashion-cnn.yaml"
CASES = [
    ("ddp", "fp32"),
    ("balanced", "fp32"),
    ("el-che", "fp32"),
    ("balanced", "fp16"),
    ("balanced", "bf16"),
]


def main() -> None:
    print("| policy | precision | test accuracy | skipped steps |\n|---|---|---|---|")
    for policy, precision in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch, "run")
            overrides = f"distributed.policy={policy}", f"precision.mode={precision}"
            subprocess.run(
                [MPT, "train", CONFIG, *overrides, "--run-dir", run], check=True, stdout=subprocess.DEVNULL
            )
            report = json.loads((run / "report.json").read_text())
        accuracy = report["final"]["val_accuracy"]
        print(f"| `{policy}` | {precision} | {accuracy:.2%} | {report['skipped_steps']} |", flush=True)


if __name__ == "__main__":
    main()
