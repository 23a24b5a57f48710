import pytest

from mpt.errors import InputError
from mpt.sweep.grid import plan_trials, split_values


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "a.yaml").write_text("model: mlp\ndata: {train: a.npz}\n")
    return lambda *arguments: plan_trials(tmp_path / "a.yaml", arguments)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1, 2,1", ["1", "2"]),
        ("[0.9,0.99],[0.9,0.95]", ["[0.9,0.99]", "[0.9,0.95]"]),
        ("{a: 1, b: ']'},null", ["{a: 1, b: ']'}", "null"]),
        ("'a,b',it's,that's", ["'a,b'", "it's", "that's"]),
    ],
)
def test_values_are_split_outside_brackets_and_quotes(text, values):
    assert split_values(text) == values


def test_every_combination_is_a_trial_and_a_single_value_is_in_all(plan):
    trials = plan("optimizer.lr=1e-3,0.1", "train.epochs=3", "seed=1,2")
    wanted = [(lr, seed) for lr in (1e-3, 0.1) for seed in (1, 2)]
    assert [(each.config.optimizer.lr, each.config.seed) for each in trials] == wanted
    assert [each.overrides for each in trials] == [{"optimizer.lr": lr, "seed": seed} for lr, seed in wanted]
    assert {each.config.train.epochs for each in trials} == {3}
    assert trials[0].name == "lr=1e-3,seed=1" == plan("seed=0,1", "optimizer.lr=1e-3,1")[2].name


def test_folder_names_are_plain_and_distinct(plan):
    names = [each.name for each in plan("data.train=../a/b.npz,../a_b.npz," + "x" * 300 + ".npz")]
    assert len(set(names)) == 3 and all("/" not in name and len(name) < 100 for name in names)


def test_an_invalid_combination_is_a_failed_trial(plan):
    trials = plan("train.batch_size=2,8", "train.min_micro_batch_size=1,4")
    assert [bool(each.config) for each in trials] == [True, False, True, True]
    assert "min_micro_batch_size" in trials[1].problem


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("optimizer.lrr=1,2", 'did you mean "lr"'),
        ("optimizer.lr=1,fast", "fast"),
        ("optimizer.lr=1,", "value is missing"),
        ("optimizer.lr=1", "several values"),
        ("seed=1,2 seed=3,4", "twice"),
        ("seed", "KEY=A,B,C"),
        ("distributed.workers=1,2", "cannot be swept"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(plan, arguments, words):
    with pytest.raises(InputError, match=words):
        plan(*arguments.split())
