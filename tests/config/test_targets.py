import pickle
import random
import sys

import pytest

from mpt.config import Target
from mpt.config.globs import select
from mpt.config.targets import call_target, load_target
from mpt.errors import InputError


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a user's file, and forget it after the test."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def write(name, code):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(code)
        return path

    before = set(sys.modules)
    yield write
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]


def call(text, **args):
    return call_target(Target(target=text, args=args), "model")


def test_a_file_imports_its_neighbour_and_each_is_imported_once(write, capsys):
    layers = write("my code/own_layers.py", "print('once')\ndef width(): return 3")
    net = write("my code/own_net.py", "from own_layers import width\ndef net(depth): return width() * depth")
    assert call(f"{net}:net", depth=2) == 6
    assert call(f"{layers}:width") == 3
    assert capsys.readouterr().out == "once\n"


def test_a_file_in_a_package_can_use_relative_imports(write):
    write("own_pkg/__init__.py", "")
    write("own_pkg/sizes.py", "WIDTH = 4")
    net = write("own_pkg/net.py", "from .sizes import WIDTH\ndef net(): return WIDTH")
    assert call(f"{net}:net") == call("own_pkg.net:net") == 4


@pytest.mark.parametrize("name", ["own_net.py", "random.py", "net-v1.2.py"])
def test_any_file_name_loads_and_pickles_without_hiding_a_module(write, name):
    path = write(name, "def add(a, b): return a + b")
    function = load_target(Target(target=f"{path}:add", args={"b": 2}), "step")
    assert pickle.loads(pickle.dumps(function))(1) == 3
    assert sys.modules["random"] is random


def test_two_files_of_one_name_stay_apart(write):
    paths = [write(f"{folder}/own_data.py", f"def make(): return {folder!r}") for folder in "ab"]
    assert [call(f"{path}:make") for path in paths + paths] == ["a", "b", "a", "b"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "x = 1\ny = x / 0",
            r'(?s)importing .* failed\n  File ".*own_net.py", line 2.*y = x / 0.*ZeroDivision',
        ),
        ("def Net(:", r"(?s)line 1.*SyntaxError"),
        ("import sys; sys.exit(0)", "SystemExit"),
        ("def Net():\n    raise KeyError('k')", r'(?s)calling .* failed\n  File ".*own_net.py", line 2'),
        ("def Net(width): pass", "missing 1 required positional argument: 'width'"),
        ("def Nett(): pass", 'has no "Net"; did you mean "Nett"'),
        ("Net = [1]", "cannot be called"),
    ],
)
def test_a_failure_shows_the_users_own_line(write, code, message):
    with pytest.raises(InputError, match=message) as caught:
        call(f"{write('own_net.py', code)}:Net")
    assert str(caught.value).startswith("model: ")
    assert "importlib" not in str(caught.value)


def test_a_missing_file_or_module_is_named(write):
    path = write("own_net.py", "")
    with pytest.raises(InputError, match=r'no file .*own_nett.py; did you mean "own_net.py"'):
        call(f"{path.with_name('own_nett.py')}:Net")
    with pytest.raises(InputError, match="No module named 'own_absent'"):
        call("own_absent.net:Net")


NAMES = ["body.0.weight", "body.0.bias", "head.weight"]


def test_globs_select_each_name_once_and_in_order():
    assert select(["head.*", "*.weight"], NAMES, "model.freeze") == ["body.0.weight", "head.weight"]


@pytest.mark.parametrize(
    ("pattern", "advice"), [("body", "body.*"), ("bias", "*.bias"), ("haed.weight", "head.weight")]
)
def test_a_glob_that_matches_nothing_is_refused_with_the_nearest(pattern, advice):
    with pytest.raises(InputError) as caught:
        select(["*", pattern], NAMES, "model.freeze")
    assert str(caught.value) == f'model.freeze: "{pattern}" matches nothing; did you mean "{advice}"?'
