import pytest

from mpt import redaction
from mpt.config import dump_config, load_config, parse_config
from mpt.config.compare import differences, portable
from mpt.config.secrets import secret_keys, with_secrets_of, without_secrets
from mpt.errors import InputError

SECRET = "s3cr3t-Zq81xLmw0Pa"
LETTERS = "abcdEFGHijklMNOPqrst"


@pytest.fixture(autouse=True)
def nothing_seen(monkeypatch):
    monkeypatch.setattr(redaction, "_seen", set())


def config(folder, args):
    return parse_config({"model": {"target": "net.py:Net", "args": args}, "data": {"train": "a.npz"}}, folder)


@pytest.mark.parametrize(
    "args",
    [
        *(
            {name: SECRET}
            for name in ("token", "use_auth_token", "apiKey", "key", "service_token", "PASSWORD")
        ),
        {"storage_options": {"aws_secret_access_key": SECRET, "region": "eu"}},
        {"headers": [{"Authorization": f"Bearer {SECRET}"}, {"X-API-Key": SECRET}]},
        {"password_db": SECRET, "api_key_openai": SECRET, "redis_pass": SECRET, "pw": SECRET},
        {"notify": f"https://hooks.slack.com/services/T01/B02/{SECRET}"},
        {"login": f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{SECRET}"},
        {"auth": ["me", SECRET]},
        {"url": f"postgresql://me:{SECRET}@db/rows"},
        {"url": f"https://store/rows?part=1&sig={SECRET}"},
        {"dsn": f"host=db password={SECRET}"},
        {"url": f"postgresql://me:{SECRET}/x@db/rows", "other": f"amqp://me:/{SECRET}@host"},
        {"dsn": f"me:{SECRET}@tcp(db:3306)/rows", "proxy": f"me:{SECRET}@proxy:8080"},
        {"dsn": f"host=db password='two {SECRET}' port=1", "other": f"host=db password = {SECRET}"},
        {"odbc": f"Server=db;Pwd={{a;{SECRET}}};Uid=me"},
        {"basic_auth": ["me", SECRET], "passwords": {"db": SECRET}, "tokens": [SECRET]},
        {"header": f"Authorization: Basic {SECRET}", "headers": [f"X-API-Key: {SECRET}"]},
        {"options": f'{{"api_key": "{SECRET}"}}'},
        dict.fromkeys(("sql_pwd", "jwt", "api_key2", "password_2", "hftoken", "zip_pass"), SECRET),
        {"roboflow_key": LETTERS},
        {"fetch": f"curl -s -u me:{SECRET} https://host/rows", "other": f"curl --user='me:{SECRET} 2' host"},
        {"fetch": f"wget --password {SECRET} host", "other": f'tool --api-key "{SECRET}" --rows 3'},
        {"fetch": ["curl", "-u", f"me:{SECRET}", "https://host/rows"]},
        {"url": f"https://host/api/rows?code={SECRET}==&part=1"},
        {"password_db": LETTERS.lower(), "password_admin": LETTERS.lower()},
        {"anything": [f"hf_{'a1' * 15}"], "secret": SECRET, "classes": {0: "cat"}},
    ],
)
def test_a_credential_is_not_saved_compared_or_shown_and_can_be_put_back(tmp_path, args):
    given = config(tmp_path, args)
    for text in (dump_config(given), str(portable(given)), redaction.redact(repr(given))):
        assert SECRET not in text and LETTERS not in text and "hf_a1" not in text
        assert LETTERS.lower() not in text
    assert not differences(args, without_secrets(args))
    if "anything" not in args:
        assert with_secrets_of(given, without_secrets(given), secret_keys(given)) == given


def test_ordinary_keys_are_no_secrets(tmp_path):
    args = {
        "pad_token": "PADDING_TOKEN_0001",
        "eos_token": "</s>",
        "image_token": "<|image_placeholder_1|>",
        "token": True,
        "new_tokens": ["<tool>"],
        "max_tokens": 4096,
        "token_mixer": "conv1d_depthwise",
        "token_pooling": "last4layers",
        "metric_key": "eval_validation_accuracy_top5",
        "feature_key": "encoder.layers.11.hidden_state",
        "key": "input_ids",
        "label2id": {"password": 0, "secret": 1},
        "credentials": "service-account.json",
        "special_tokens": ["PADDING_TOKEN_0001", "Qwen2VLStartOfImage"],
        "tokens": ["<|im_start|>", "ENTITY_START_1", "internationalization"],
        "train_tokens": "data/tokens2024v2final.bin",
        "ignore_keys": ["encoder.conv2d.weight"],
        "fields": {"tokens": "words"},
        "text_key": "encoderHiddenStatesLast",
        "token1": "yes",
        "artifact": "team/model@best:1200",
        "feature_keys": ["resnet101features", "sentinel2l2a", "resnext101_32x8d"],
        "api_tokens": ["<API>", "</API>"],
        "num_passwords": 100000,
        "forward_pass": "conv2d_then_linear",
        "prompt": "Prior authorization: basic cover. Top-secret: no. Password: unknown. token = next(it)",
        "urls": ["https://host:8080/a@v1", "http://[::1]:80/a@b", "zip://a.csv::s3://b/c@d", "file://C:/a@b"],
        "image": "ubuntu:22.04@sha256:12ab",
        "commands": ["docker run -u 1000:1000 a", "curl -u me host", "tool --token --key input_ids"],
        "command": ["docker", "run", "-u", "root:root", "image"],
        "lookup": "https://host/rows?code=en-GB&zip_code=90210",
        "password_policy": "strict",
        "system": "Explain the --password option.",
        "code": "SKU-2024-01-15-007",
        "repository": "ssh://git@host/sk-learn-experiments-of-the-year?key=main",
    }
    assert without_secrets(config(tmp_path, args)).model.args == args


@pytest.mark.parametrize(
    ("line", "override"),
    [
        ("", f"model.token={SECRET}"),
        ("", f"model.args={{token: {SECRET}, a: [}}"),
        ("", f"train.epochs=https://me:{SECRET}@host"),
        *((f"log: {{wandb: {{password: {text}}}}}", "name=a") for text in (f"!{SECRET} ", f"!{SECRET}!a ")),
        (f"step: {{target: a.py:f, args: {{login: [me, *{SECRET}]}}}}", "name=a"),
        ("", f"model.args.password=[!{SECRET} a]"),
        (f"seed: {{notes: {'x' * 45}, password: {SECRET}}}", "name=a"),
        (f"log: {{wandb: {{api_key: {SECRET}: 1}}}}", "name=a"),
    ],
)
def test_an_error_in_the_config_shows_no_credential(tmp_path, line, override):
    (tmp_path / "train.yaml").write_text(f"model: mlp\ndata: {{train: a.npz}}\n{line}\n")
    with pytest.raises(InputError) as refused:
        load_config(tmp_path / "train.yaml", [override])
    assert SECRET[:6] not in str(refused.value)


def test_a_credential_is_hidden_wherever_a_stream_is_cut_and_numbers_are_spared():
    redaction.remember([SECRET, "1234"])
    text = f"with {SECRET} and 1234, loss 0.1234\n"
    for cut in range(text.index(" and")):
        shown, held = redaction.redact_stream(text[:cut])
        assert shown + redaction.redact_stream(held + text[cut:])[0] == "with *** and ***, loss 0.1234\n"


@pytest.mark.parametrize(
    "value",
    [
        ["--verbose", "--password", "made-up-word"],
        [["X-API-Key", "made-up-word"]],
        [{"name": "api_key", "value": "made-up-word"}],
    ],
)
def test_a_secret_beside_its_name_is_left_out_and_put_back(value):
    settings = {"args": {"extra": value, "labels": ["password", "billing"]}}
    stored = without_secrets(settings)
    assert "made-up-word" not in str(stored) and stored["args"]["labels"] == ["password", "billing"]
    assert with_secrets_of(settings, stored, secret_keys(settings)) == settings
