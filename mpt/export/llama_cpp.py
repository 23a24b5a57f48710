"""Finding and running llama.cpp's converter and programs. No torch, so that a refusal comes at once."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpt.errors import InputError, MptError
from mpt.extras import require

CONVERTER = "convert_hf_to_gguf.py"
HOW_TO_GET = (
    "Get llama.cpp with `git clone https://github.com/ggml-org/llama.cpp`, and name that folder in "
    "--llama-cpp or LLAMA_CPP_DIR. Build its programs there with `cmake -B build && cmake --build build -j`, "
    "or put them on PATH with `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`."
)
_LOG_LINES = 8

Ask = Callable[[str, dict[str, Any]], Any]  # posts to one of the server's routes, and returns its reply


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    quantizer: str | None
    server: str | None

    @classmethod
    def find(cls, folder: Path | None, quantize: str | None) -> "LlamaCpp":
        """Find a checkout's converter, and its programs or those on PATH. Refuses a type that they lack."""
        if folder is None and not os.environ.get("LLAMA_CPP_DIR"):
            raise InputError(f"a GGUF file is written by llama.cpp's {CONVERTER}. {HOW_TO_GET}")
        folder = (folder or Path(os.environ["LLAMA_CPP_DIR"])).expanduser().resolve()
        if not (folder / CONVERTER).is_file():
            raise InputError(f"{folder} has no {CONVERTER}, so it is no llama.cpp checkout. {HOW_TO_GET}")
        require("sentencepiece", "gguf", "llama.cpp's converter")
        places = os.pathsep.join(
            map(str, [folder / "build" / "bin", folder / "bin", folder, *os.get_exec_path()])
        )
        found = cls(
            folder / CONVERTER, *(shutil.which(f"llama-{n}", path=places) for n in ("quantize", "server"))
        )
        if quantize:
            found._require_type(quantize)
        return found

    def _require_type(self, quantize: str) -> None:
        if self.quantizer is None:
            raise InputError(f"--quantize needs llama-quantize, which is not built or on PATH. {HOW_TO_GET}")
        usage = subprocess.run([self.quantizer, "--help"], capture_output=True, text=True)
        if not (types := re.findall(r"^ *\d+ +or +(\w+)", usage.stdout.lower(), re.MULTILINE)):
            raise InputError(f"{self.quantizer} does not run: {usage.stderr.strip()}")
        if quantize.lower() not in types:
            raise InputError(f"--quantize {quantize} is none of llama.cpp's types: {', '.join(types)}.")

    def convert(self, folder: Path, out: Path, outtype: str, name: str) -> None:
        options = [f"--outfile={out}", f"--outtype={outtype}", f"--model-name={name}"]
        _run(CONVERTER, [sys.executable, self.converter, folder, *options])

    def quantize(self, source: Path, out: Path, kind: str) -> None:
        _run("llama-quantize", [str(self.quantizer), source, out, kind.upper()])

    @contextlib.contextmanager
    def serving(self, file: Path, context: int) -> Iterator[Ask]:
        """Load a file in llama-server, on the CPU and behind a socket that only this user can reach."""
        with tempfile.TemporaryDirectory(prefix="mpt-") as folder, tempfile.TemporaryFile() as log:
            address = os.path.join(folder, "llama.sock")
            command = [str(self.server), "--model", str(file), "--host", address, "--ctx-size", str(context)]
            # Repacking would copy the weights, which are otherwise only mapped.
            command += ["--jinja", "--parallel", "1", "--device", "none", "--no-repack", "--no-warmup"]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=_environment()
            )

            def ask(route: str, body: dict[str, Any]) -> Any:
                try:
                    status, reply = _request(address, route, body)
                except (OSError, http.client.HTTPException):
                    raise _failure("llama-server", log) from None
                if status != 200:
                    raise MptError(f"llama-server refused {route} for the GGUF file: {reply.decode()}")
                return json.loads(reply)

            try:
                while not _is_ready(address):
                    if process.poll() is not None:
                        raise _failure("llama-server", log)
                    time.sleep(0.05)
                yield ask
            finally:
                process.kill()
                process.wait()


def _is_ready(address: str) -> bool:
    with contextlib.suppress(OSError, http.client.HTTPException):
        return _request(address, "/health")[0] == 200
    return False


def _request(address: str, route: str, body: dict[str, Any] | None = None) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(address)
        connection.request("POST" if body else "GET", route, body and json.dumps(body))  # type: ignore[arg-type]
        response = connection.getresponse()
        return response.status, response.read()


def _environment() -> dict[str, str]:
    """The user's settings for their own server must not change the check, and nothing is to be downloaded."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    return kept | {"HF_HUB_OFFLINE": "1"}


def _run(name: str, command: Sequence[str | Path]) -> None:
    with tempfile.TemporaryFile() as log:
        if subprocess.call(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=_environment()):
            raise _failure(name, log)


def _failure(name: str, log: Any) -> MptError:
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()[-_LOG_LINES:]
    return MptError(
        f"llama.cpp's {name} failed, so no GGUF file was written. A newer llama.cpp may know more models and "
        "tokenizers. Its last lines were:" + "".join(f"\n  {line}" for line in lines)
    )
