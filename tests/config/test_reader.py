import codecs

import pytest

from mpt.config import load_config
from mpt.errors import InputError


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 0.0001),
        ("65_536", 65536),
        ("2**16", 65536),
        ("2**-3", 0.125),
        ("010", 10),
        ("0x10", 16),
        ("-.5", -0.5),
        (".inf", float("inf")),
        ("no", "no"),
        ("12:30", "12:30"),
        ("2024-01-02", "2024-01-02"),
        ("'1e-4'", "1e-4"),
        ("False", False),
        ("null", None),
    ],
)
def test_values_mean_what_they_look_like_in_files_and_overrides(load, text, value):
    for config in (load(f"model:\n  args:\n    x: {text}"), load("", f"model.args.x={text}")):
        assert config.model.args["x"] == value
        assert type(config.model.args["x"]) is type(value)


@pytest.mark.parametrize("name", ["no", "12:30", "010", "1e-3", "1.10", "true", "café"])
def test_a_name_stays_as_written(load, name):
    assert load(f"name: {name}").name == name
    assert load("", f"name={name}").name == name


def test_a_module_name_that_looks_like_a_number_stays_as_written(load):
    assert load("precision: {fp32_modules: [0, 1.10]}").precision.fp32_modules == ["0", "1.10"]


TEXT = "name: café  # é\nmodel:\n  name: cnn\n\ndata:\n  train: a.txt\n"


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.replace("\n", " \t\n").encode(),
        TEXT.rstrip().encode(),
        f"---\n{TEXT}---\n".encode(),
    ],
    ids=["bom", "crlf", "cr", "utf16", "utf16be", "utf16-bare", "trailing-tabs", "no-newline", "markers"],
)
def test_files_as_editors_save_them_read_alike(tmp_path, content):
    path = tmp_path / "train.yaml"
    path.write_bytes(TEXT.encode())
    clean = load_config(path)
    path.write_bytes(content)
    assert load_config(path) == clean


def test_anchors_and_merge_keys_work(load):
    config = load("data:\n  train: &a {path: a.txt, pack: false}\n  val: {<<: *a, path: b.txt}")
    assert config.data.val.pack is False
    assert config.data.val.path.endswith("/b.txt")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", 'train.yaml:2: duplicate key "seed", first given at train.yaml:1'),
        ("train:\n\tepochs: 2", "train.yaml:2: YAML does not allow a tab"),
        ("train:\n  epochs:2\n  batch_size: 3", "train.yaml:3: unexpected colon"),
        ("train:\n\u00a0\u00a0epochs: 2", "only looks like a space"),
        ("model:\n  freeze: [*.bias]", "train.yaml:2: a value that starts with * needs quotes"),
        ("train:\u00a0\n  epochs: 2", "has a no-break space"),
        ("```yaml\nseed: 1\n```", "train.yaml:1: remove the Markdown fences"),
        ("name: 'open", "from line 1"),
        ("seed: 1\nname: a\x01", "train.yaml:2: remove the control character U+0001"),
        ("seed: 1\n---\nseed: 2", "train.yaml:3: a second YAML document"),
        ("seed: !!python/object/apply:os.getpid []", "train.yaml:1: the tag !!python/object/apply:os.getpid"),
        pytest.param(BOMB, "50,000 values at most", id="alias-bomb"),
        ("seed: &a [*a]", 'no anchor is named "a"'),
        pytest.param("seed: " + "[" * 5000, "32 levels deep", id="deep"),
        pytest.param("#" * 2**20, "1 MiB at most", id="large"),
    ],
)
def test_bad_yaml_is_refused_with_its_line(refusal, text, message):
    assert message in refusal(text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 1\nname: caf\xe9", r"train\.yaml:2: .*save the file as UTF-8"),
        (b"- a\n- b", "expected lines of `key: value`"),
        (b"", r"(?s)model is required.*data is required"),
        (None, "cannot read the config: No such file"),
    ],
)
def test_a_file_that_is_no_config_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "train.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "train.yaml")
