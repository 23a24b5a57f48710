"""Conversations of uneven length, made of real text: the functions of Python's standard library.

    python benchmarks/conversations.py FILE

The docstrings and the code are the work of Python's authors (PSF licence), and are read from the running
interpreter. Only the one-line requests are made up. A third of the conversations ask what a function
does, a third ask for the docstring of some code, and a third ask for the code of a docstring.
"""

import ast
import json
import random
import sys
import sysconfig
from pathlib import Path

MAX_CHARACTERS = 1600  # about 450 tokens, so that hardly any conversation is cut at 512


def conversations() -> list[dict[str, list[dict[str, str]]]]:
    turns = []
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if not isinstance(node, ast.FunctionDef) or not (text := ast.get_docstring(node)):
                continue
            node.body = node.body[1:] or [ast.Pass()]
            name, code = f"`{node.name}({ast.unparse(node.args)})`", f"```python\n{ast.unparse(node)}\n```"
            kinds = [
                (f"What does {name} in Python's {file.stem} module do?", text),
                (f"Write a docstring for this function.\n\n{code}", text),
                (f"Write {name}, which is documented so:\n\n{text}", code),
            ]
            turns.append(kinds[len(turns) % 3])
    random.Random(0).shuffle(turns)
    return [
        {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]}
        for asked, answer in turns
        if len(asked) + len(answer) <= MAX_CHARACTERS
    ]


def write_conversations(file: Path) -> None:
    file.write_text("".join(json.dumps(record) + "\n" for record in conversations()), "utf-8")


if __name__ == "__main__":
    write_conversations(Path(sys.argv[1]))
