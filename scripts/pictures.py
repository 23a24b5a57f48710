"""Make docs/images again from a real run of the quick start: `python -m scripts.pictures`.

Needs tmux, Chromium and the `dev` extra.
"""

import io
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageChops
from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from tests.support.chromium import open_page

ROOT = Path(__file__).resolve().parents[1]
IMAGES = ROOT / "docs" / "images"
COLOURS = ["0f1218", "ff7373", "55d08f", "f2b350", "6ba1ff", "d987d3", "4cc3db", "e4e8ef"]
TERMINAL = """<meta charset="utf-8"><body style="margin: 0; background: {background}; color: {foreground}">
<pre style="margin: 20px; font: 15px/1.4 'DejaVu Sans Mono', monospace">{code}</pre>"""


def train_in_tmux(scratch: Path) -> str:
    """Run the quick start on an 80×24 terminal, and give the dashboard as it was nine tenths through."""
    tmux = ["tmux", "-u", "-S", str(scratch / "tmux")]
    mpt = Path(sys.executable).with_name("mpt")
    command = shlex.join([str(mpt), "train", str(ROOT / "configs" / "quickstart.yaml"), "--run-dir", "run"])
    environment = os.environ | {"LANG": "C.UTF-8", "CI": ""}
    subprocess.run(
        [*tmux, "new-session", "-d", "-x", "80", "-y", "24", command],
        cwd=scratch,
        env=environment,
        check=True,
    )
    chosen = ""
    while screen := subprocess.run([*tmux, "capture-pane", "-ep"], capture_output=True, text=True).stdout:
        done = re.search(r"(\d+)%\s+step", Text.from_ansi(screen).plain)
        if done and int(done[1]) <= 90:
            chosen = screen
        time.sleep(1)
    if not chosen:
        sys.exit("The quick start showed no dashboard. Run it by hand to see why.")
    lines = chosen.rstrip().splitlines()
    return "\n".join(lines[next(i for i, line in enumerate(lines) if "●" in line) :])


def terminal_page(screen: str) -> str:
    red_green_blue = [(int(c[:2], 16), int(c[2:4], 16), int(c[4:], 16)) for c in COLOURS]
    console = Console(file=io.StringIO(), record=True, width=80)
    console.print(Text.from_ansi(screen))
    theme = TerminalTheme(red_green_blue[0], red_green_blue[-1], red_green_blue)
    return console.export_html(theme=theme, code_format=TERMINAL, inline_styles=True)


def screenshot(page: Path, width: int, height: int) -> Image.Image:
    file = page.with_suffix(".png")
    open_page(
        page, f"--screenshot={file}", f"--window-size={width},{height}", "--force-device-scale-factor=1.5"
    )
    return Image.open(file).convert("RGB")


def save(image: Image.Image, name: str) -> None:
    """Cut to its content, with an even margin, in 256 colours."""
    box = ImageChops.difference(image, Image.new("RGB", image.size, image.getpixel((0, 0)))).getbbox()
    assert box, f"{name} came out blank"
    image = image.crop((0, 0, image.width, min(image.height, box[3] + box[1])))
    image.quantize(method=Image.Quantize.FASTOCTREE).save(IMAGES / name, optimize=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "dashboard.html").write_text(terminal_page(train_in_tmux(scratch)), encoding="utf-8")
        save(screenshot(scratch / "dashboard.html", 764, 700), "dashboard.png")

        # Down to the bars of where the time went. The set-up, further on, holds this machine's paths.
        page = (scratch / "run" / "report.html").read_text(encoding="utf-8")
        cut = "<style>[data-plots=timelines], [data-plots=timelines] ~ * { height: 0; overflow: hidden; "
        cut += "visibility: hidden }</style></head>"
        (scratch / "report.html").write_text(page.replace("</head>", cut, 1), encoding="utf-8")
        save(screenshot(scratch / "report.html", 1120, 2200), "report.png")


if __name__ == "__main__":
    main()
