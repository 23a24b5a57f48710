import bisect
import functools
import json
import shlex
from dataclasses import replace

import pytest
import yaml
from typer.testing import CliRunner

from mpt.errors import InputError
from mpt.memory.planner.choice import any_fits
from mpt.memory.planner.decision import decide
from mpt.memory.planner.inputs import PassBytes, PassCost
from mpt_cli.main import app
from tests.support.chat_templates import TEMPLATES, byte_tokenizer
from tests.support.tiny_hf import write_records
from tests.support.tiny_lms import tiny_lm

GIB = 2**30
# Llama 2 7B's width, in two layers.
LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
LINEAR = 2 * (4 * 4096**2 + 3 * 4096 * 11008)
PARAMETERS = LINEAR + 2 * 32000 * 4096 + 5 * 4096


@pytest.fixture
def plan(tmp_path):
    """Runs `mpt plan` on a model of which there is only config.json."""
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "text.jsonl").write_text('{"text": "hello"}\n')
    keys = {"data": {"train": "text.jsonl", "max_length": 256}, "train": {"batch_size": 4}}
    config = tmp_path / "train.yaml"
    config.write_text(yaml.safe_dump({"model": {"hf": "./model"}, "optimizer": {"lr": 1e-4}, **keys}))

    def run(line, status=0, as_json=True):
        arguments = ["plan", str(config), "--host-memory", "4GiB", *shlex.split(line), *["--json"] * as_json]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if as_json else result.stdout

    return run


def test_two_cards_hold_what_neither_can_alone(plan):
    alone = plan("--device 10GiB", status=1)
    assert not alone["fits"] and alone["parameters"] == PARAMETERS
    assert alone["workers"][0]["peak_bytes"] > 16 * PARAMETERS
    offers = "\n".join(alone["suggestions"])
    assert "adamw-8bit" in offers and "model.lora" in offers and "for each worker" in offers

    both = plan("--device 10GiB --device 8GiB --link 1000GB")
    assert (both["fits"], both["sharding"], both["offload"], both["host_bytes"]) == (
        True,
        "optimizer",
        "none",
        0,
    )
    assert [worker["memory_bytes"] for worker in both["workers"]] == [10 * GIB, 8 * GIB]
    assert all(
        worker["used"] and worker["peak_bytes"] <= worker["memory_bytes"] for worker in both["workers"]
    )
    assert both["caveats"] == [
        "The model has no tokenizer, so the data was not read, and samples count as 256 tokens long."
    ]


def test_the_memory_that_it_asks_for_is_enough(plan):
    asked = next(each for each in plan("--device 2GiB", status=1)["suggestions"] if "each worker" in each)
    assert plan(f"--device {asked.split()[2]}GiB")["fits"]


def test_activations_count_and_quantizing_saves_what_it_should(plan):
    def peak(line):
        return plan(f"--device 80GiB model.lora.rank=8 {line}")["workers"][0]["peak_bytes"]

    plain = peak("")
    assert peak("data.max_length=4096") > plain + 4 * 3840 * 2 * 2 * 2 * 11008  # two MLPs' gate and up
    widened = 4 * 4096 * 11008
    assert plain - peak("model.quantize=nf4") == pytest.approx(LINEAR * (2 - 0.5625) - widened, rel=1e-3)


def test_a_small_card_is_left_out_in_words_and_refused_in_a_list(plan):
    said = plan("--device 24GiB --device 1GiB", as_json=False)
    assert "It fits." in said and "cuda:1 is left out: its part would take" in said
    listed = "'distributed.workers=[{device: cuda:0, memory: 24GiB}, {device: cuda:1, memory: 1GiB}]'"
    assert "distributed.workers without cuda:1" in plan(listed, status=1)["suggestions"]


def test_a_size_without_a_unit_is_bad_usage(plan):
    with pytest.raises(InputError, match="--device: expected a size"):
        plan("--device 24")


def test_a_slow_link_gets_stages_and_the_plan_says_what_else_it_priced(plan):
    found = plan("--device 10GiB --device 8GiB --link 100MB")
    assert found["sharding"] == "pipeline" and "The runner-up, sharding: optimizer" in found["timing"]
    assert [(each["blocks"], each["streamed_blocks"]) for each in found["workers"]] == [(1, 0), (1, 0)]
    assert found["step_bytes"] == 2 * 4 * 255 * 4096 * 4  # each way, the fp32 hidden states of four samples


def test_stages_are_cut_by_what_a_usual_sample_asks_of_the_head(tmp_path):
    tokenizer = byte_tokenizer(TEMPLATES["qwen2"])
    tokenizer.save_pretrained(tmp_path / "base")
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 32, "num_hidden_layers": 12}
    # The head has about six blocks' weights.
    tiny_lm("llama", vocab_size=22_000, **sizes).config.save_pretrained(tmp_path / "base")

    def blocks(*lengths):
        turns = [[("user", "q" * asked), ("assistant", "a" * answered)] for asked, answered in lengths]
        records = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
        keys = {
            "model": {"hf": "./base", "lora": {"rank": 2}},
            "data": {"train": write_records(tmp_path / "chats.jsonl", records)},
            "optimizer": {"lr": 1e-4},
            "train": {"batch_size": 32, "micro_batch_tokens": 512},
            "distributed": {"workers": ["cpu", "cpu"], "sharding": "pipeline"},
        }
        (tmp_path / "train.yaml").write_text(yaml.safe_dump(keys))
        result = CliRunner().invoke(app, ["plan", str(tmp_path / "train.yaml"), "--json"])
        assert result.exit_code == 0, result.output
        return [each["blocks"] for each in json.loads(result.stdout)["workers"]]

    long_answers, short_answers = [(1, 300)] * 31, [(300, 1)] * 31
    assert blocks(*long_answers, (340, 1)) == [9, 3]
    assert blocks(*short_answers, (1, 340)) == [6, 6]


def test_blocks_that_do_not_add_up_are_refused(plan):
    with pytest.raises(InputError, match="the model has 2 blocks, and the pipeline's stages come to 3"):
        plan("'distributed.workers=[{device: cpu, blocks: 2}, {device: cpu}]'")


def deepened(workload, depth):
    """The traced model with its last block repeated, which spares tracing it at every depth."""
    model, more = workload.model, depth - len(workload.model.blocks)
    added = (model.blocks[-1],) * more
    tensors = model.tensors + (model.blocks[-1].trainable // 7,) * 7 * more
    deeper = replace(model, whole=sum(added, model.whole), blocks=model.blocks + added, tensors=tensors)

    @functools.cache
    def pass_cost(*variant):
        cost = workload.pass_cost(*variant)
        *rest, block, after = cost.parts
        peak = PassBytes(tuple((n, size + more * block.kept.at(n)) for n, size in cost.peak.points))
        return PassCost(peak, (*rest, *[block] * (more + 1), after), cost.boundary)

    return replace(workload, model=deeper, pass_cost=pass_cost)


@pytest.mark.parametrize("keys", ["", "model.lora.rank=8", "model.lora.rank=8 model.quantize=nf4"])
def test_a_third_more_memory_holds_a_model_a_quarter_deeper(plan, monkeypatch, keys):
    asked = []
    monkeypatch.setattr("mpt.memory.job.decide", lambda *given: asked.append(given) or decide(*given))
    sizes = "data.max_length=1024 train.batch_size=16 distributed.offload=none"
    plan(f"--device 24GiB --device 8GiB {sizes} {keys}")
    ((_, workload, devices),) = asked

    def deepest(cards):
        return 1 + bisect.bisect(
            range(2, 400), False, key=lambda n: not any_fits(deepened(workload, n), cards)
        )

    assert deepest(devices) >= 1.25 * deepest(devices[:1]) > 5


def test_a_mixture_of_30b_fits_24_and_8_gib_with_its_experts_quantized(plan, tmp_path):
    """Qwen3-30B-A3B."""
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "head_dim": 128, "vocab_size": 151936}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "qwen3_moe", **sizes, **experts}))
    keys = "model.lora.targets=[q_proj,k_proj,v_proj,o_proj] model.quantize=nf4 distributed.offload=none"
    found = plan(f"--device 24GiB --device 8GiB data.max_length=1024 {keys}")
    assert not any("cannot run without data" in each for each in found["caveats"])
    assert 16 * GIB < sum(worker["peak_bytes"] for worker in found["workers"]) < 32 * GIB
