from mpt.config import parse_config, with_overrides


def test_a_run_name_in_brackets_is_text(tmp_path):
    config = parse_config({"model": "mlp", "data": {"train": "a.npz"}}, tmp_path)
    assert with_overrides(config, ["name=[/bold]"]).name == "[/bold]"
