import glob

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from mpt.config import Config, dump_config, load_config, parse_config, with_overrides
from mpt.config.compare import differences, portable
from mpt.errors import InputError


def test_mappings_merge_and_lists_replace(load):
    config = load("model: {args: {a: 1, b: 2}, freeze: [x, y]}", "model.args={b: 3}", "model.freeze=[z]")
    assert (config.model.args, config.model.freeze) == ({"a": 1, "b": 3}, ["z"])


def test_an_empty_section_keeps_what_it_inherits_and_null_resets_it(load, tmp_path):
    assert load("model:\n  # name: cnn\ntrain:").model.target == f"{tmp_path}/net.py:Net"
    assert load("model: {args: {a: 1}}", "model.args=null").model.args == {}


@pytest.mark.parametrize(
    ("text", "override", "same_as"),
    [
        ("train: {epochs: 3}", "train.steps=5", "train: {steps: 5}"),
        ("train: {steps: 5}", "train.epochs=3", "train: {epochs: 3}"),
        ("loss: mse", "step=a.py:b", "step: a.py:b"),
        ("step: a.py:b", "loss=mse", "loss: mse"),
        ("model: {hf: a/b, lora: {rank: 2}}", "model.name=gpt", "model: gpt"),
        (
            "optimizer: {betas: [0.9, 0.9], weight_decay: 1}",
            "optimizer=SGD",
            "optimizer: {name: sgd, weight_decay: 1}",
        ),
        ("schedule: {name: cosine, min_lr_ratio: 0.1}", "schedule.name=constant", ""),
        ("data: {train: {path: a.txt, pack: true}}", "data.train=data.py:train", ""),
        ("data: {train: {args: {n: 1}}}", "data.train.path=a.txt", "data: {train: a.txt}"),
        ("data: {val: a.txt}", "data.val_fraction=0.1", "data: {val_fraction: 0.1}"),
    ],
)
def test_setting_one_alternative_clears_the_inherited_one(load, text, override, same_as):
    assert load(text, override) == load(same_as)


def test_arguments_can_be_added_to_a_bare_target(load):
    assert load("", "data.train.args.n=5").data.train.args == {"n": 5}


def test_an_override_can_change_one_entry_of_a_list(load, refusal):
    text = "distributed: {workers: [cpu, {device: cpu, threads: 2}]}"
    first, second = load(
        text, "distributed.workers.0.slowdown=2", "distributed.workers.1.slowdown=3"
    ).distributed.workers
    assert (first.slowdown, second.slowdown, second.threads) == (2, 3, 2)
    assert "no list entry 2" in refusal(text, "distributed.workers.2.threads=1")


@pytest.mark.parametrize(
    "text", ["*.bias", "run #2", "a: b", "a=b", "{% for m in messages %}", "[/bold]x", "5 # a"]
)
def test_text_in_an_override_needs_no_second_quoting(load, text):
    assert load("", f"name={text}").name == text


@pytest.mark.parametrize("text", ["[*.bias, head.*]", '["*.bias", "head.*"]', "[*.bias,head.*]"])
def test_globs_in_an_overrides_list_need_no_quotes(load, text):
    assert load("", f"model.freeze={text}").model.freeze == ["*.bias", "head.*"]


def test_paths_are_relative_to_the_file_that_holds_them(tmp_path, monkeypatch):
    (tmp_path / "common").mkdir()
    (tmp_path / "job" / "weights").mkdir(parents=True)
    (tmp_path / "common/base.yaml").write_text("data: {train: data.py:train}\nstep: pkg.steps:one")
    (tmp_path / "job/a.yaml").write_text("base: ../common/base.yaml\nmodel: {hf: weights}")
    monkeypatch.chdir(tmp_path)
    config = load_config("job/a.yaml", ["data.val=val.txt", "model.init_from=../old", "optimizer.lr=1e-5"])
    assert config.data.train.target == f"{tmp_path}/common/data.py:train"
    assert config.data.val.path == f"{tmp_path}/job/val.txt"
    assert (config.model.hf, config.model.init_from) == (f"{tmp_path}/job/weights", tmp_path / "old")
    assert (config.workdir, config.name, config.step.target) == (tmp_path / "job", "a", "pkg.steps:one")
    assert with_overrides(config, ["model.hf=org/model"]).model.hf == "org/model"


def test_brackets_in_the_folders_name_are_no_part_of_a_glob(tmp_path):
    folder = tmp_path / "try [2]"
    folder.mkdir()
    (folder / "a.txt").touch()
    config = parse_config({"model": "gpt", "data": {"train": "*.txt"}}, folder)
    assert glob.glob(config.data.train.path) == [str(folder / "a.txt")]
    assert with_overrides(config, []) == config


def test_a_problem_in_a_base_names_that_file(refusal, tmp_path):
    (tmp_path / "minimal.yaml").write_text("model: cnn\ndata: {train: a.txt}\nsed: 1")
    assert refusal() == 'minimal.yaml:3: unknown key "sed"; did you mean "seed"?'


def test_a_cycle_of_bases_is_refused(refusal, tmp_path):
    (tmp_path / "minimal.yaml").write_text("base: train.yaml")
    assert (
        refusal() == "minimal.yaml:1: base: the files form a cycle: train.yaml -> minimal.yaml -> train.yaml"
    )


def test_a_missing_base_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_text("seed: 1\nbase: gone.yaml")
    with pytest.raises(InputError, match=r"a\.yaml:2: base: there is no file"):
        load_config(tmp_path / "a.yaml")


class Holder(BaseModel):
    config: Config


def assert_survives_yaml_and_json(config, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text(dump_config(config), encoding="utf-8")
    assert load_config(folder / "config.yaml") == config
    assert Holder.model_validate_json(Holder(config=config).model_dump_json()).config == config


def test_a_full_config_reloads_from_any_folder(load, tmp_path):
    config = load("""
name: 1e-3
loss: {target: a.py:b, args: {weights: {0: 1.5}, limit: .inf}}
data: {val: {path: "*.jsonl", fields: {text: review}}}
optimizer: {betas: [0.8, 0.9], groups: [{match: "*.bias", weight_decay: 0}]}
schedule: {name: cosine, warmup: 0.07}
ema: {}
train: {steps: 10, max_time: 3h50min, eval_every: null, compile: max-autotune}
distributed: {workers: [{device: cpu, precision: fp16}], sync_delay: 0.1ms}
checkpoint: {best: null}
""")
    assert_survives_yaml_and_json(config, tmp_path / "elsewhere")


TRICKY = (
    st.sampled_from(["1e-4", "2**3", "010", "no", "null", "<<", "a\t", "a\n b", "*", "~", "=", " "])
    | st.text()
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TRICKY,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY | st.integers(), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(TRICKY, VALUES, max_size=3))
def test_any_arguments_reach_the_workers_and_the_run_folder_unchanged(tmp_path, args):
    config = parse_config({"model": {"name": "mlp", "args": args}, "data": {"train": "a.npz"}}, tmp_path)
    assert_survives_yaml_and_json(config, tmp_path)


def test_hosts_may_differ_in_paths_and_workers_only(tmp_path):
    def host(folder, *overrides):
        data = {"train": {"target": "data.py:train", "args": {"root": f"/{folder}"}}, "val": "val.txt"}
        config = parse_config({"name": folder, "model": "net.py:Net", "data": data}, tmp_path / folder)
        return portable(with_overrides(config, overrides))

    assert host("a") == host("b", "distributed.workers=3")
    assert differences(
        host("a"), host("b", "optimizer.lr=0.5", "model=net.py:Other", "data.train.args.n=1")
    ) == {
        "optimizer.lr": (0.001, 0.5),
        "model.target": ("net.py:Net", "net.py:Other"),
        "data.train.args.n": (None, 1),
    }
