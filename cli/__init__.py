"""The `mpt` command: typer commands and rich views."""

import sys

# Here, because the commands' own imports fail on Windows.
if sys.platform == "win32":
    print(
        "error: mpt's commands need Linux or macOS. On Windows, install and run mpt inside WSL2 "
        "(`wsl --install`), which can use your NVIDIA GPU. The precision library, `import mpt`, works here.",
        file=sys.stderr,
    )
    sys.exit(2)
