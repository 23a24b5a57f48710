"""Windows, stood in for by hiding the modules that it lacks."""

import subprocess
import sys

HIDE = "import sys; sys.modules.update(dict.fromkeys(['fcntl', 'resource', 'termios', 'pwd', 'grp']))\n"
LIBRARY = """
import mpt
for name in set(mpt.__all__) - {"load_run", "train"}:
    getattr(mpt, name)
model = torch.nn.Linear(2, 2)
masters = mpt.MasterWeights(model, torch.bfloat16)
with mpt.autocast("cpu", torch.bfloat16):
    model(torch.ones(1, 2)).sum().backward()
print(masters.parameters()[1].grad.tolist())
"""


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_the_library_needs_no_posix_module():
    done = python("import psutil, torch  # which have their own code for Windows\n" + HIDE + LIBRARY)
    assert done.stdout == "[1.0, 1.0]\n", done.stderr


def test_the_commands_say_to_use_wsl2():
    done = python(HIDE + "sys.platform = 'win32'\nfrom mpt_cli.main import main")
    assert (done.returncode, "WSL2" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
