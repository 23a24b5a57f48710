"""What a run starts or resumes from keeps its meaning, or is refused."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from mpt.errors import InputError
from mpt.models.mapped import is_mapped
from mpt.models.quantize import marked_layers, quantization_of, round_layers
from tests.inference.conftest import mpt  # noqa: F401
from tests.models.test_round_trip import NF4, RECORDS, job
from tests.support.building import everything_of
from tests.support.families import model_class, save_family
from tests.support.tiny_hf import write_records

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")

TOKENS = torch.arange(40, 60)[None]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_family("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def qlora(pool, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qlora")
    model = {"hf": llama, "lora": {"rank": 2, "alpha": 8}, "quantize": "nf4", "args": {"rms_norm_eps": 0.1}}
    config = job(folder, "causal-lm", model)
    return pool.train(config, folder / "run"), config


@pytest.fixture
def built(tmp_path):
    def build(records=RECORDS["causal-lm"], **model):
        return everything_of(write_records(tmp_path / "records.jsonl", records), model=model)[1]

    return build


def assert_same(ours, theirs, tolerance=1e-5):
    got, wanted = (model.eval()(input_ids=TOKENS).logits for model in (ours, theirs))
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=0)


def save_adapter(model, folder, **settings):
    usual = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 12, "init_lora_weights": False}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**usual | settings))
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}},
        {"use_dora": True, "modules_to_save": ["norm"]},
        {"target_modules": ["lm_head", "v_proj"]},
    ],
    ids=["rslora", "dora", "head"],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_peft_adapter_trains_on_with_its_own_settings(llama, tmp_path, built, settings):
    folder = tmp_path / "adapter"
    theirs = save_adapter(model_class("llama").from_pretrained(llama), folder, **settings)
    for model in (
        {"hf": str(folder)},
        {"hf": llama, "init_from": str(folder), "lora": {"rank": 4}},
        {"hf": llama, "init_from": str(folder / "adapter_model.safetensors")},
    ):
        ours = built(**model)
        assert_same(ours.module, theirs)
        assert ours.adapter_only and not ours.notes and not ours.origin["base_changed"]


def test_an_adapter_of_the_language_model_alone_goes_on_the_whole_model(tmp_path, built):
    base = save_family("qwen3.5", tmp_path / "base")
    text_only = transformers.AutoModelForCausalLM.from_pretrained(base)
    theirs = save_adapter(text_only, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    assert_same(built(hf=str(tmp_path / "adapter")).module, theirs)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora": {"alpha": 16}}, "alpha is 16, but the adapter .* has 8"),
        ({"lora": {"rank": 8}}, "rank is 8, but the adapter .* has 2"),
        ({"lora": {"targets": ["all-linear"]}}, "targets differs"),
        ({"quantize": "int8"}, "starts from is in nf4"),
    ],
)
def test_a_key_that_contradicts_the_starting_adapter_is_refused(qlora, llama, built, keys, message):
    with pytest.raises(InputError, match=message):
        built(hf=llama, init_from=str(qlora[0].folder), **keys)


@pytest.mark.parametrize(
    ("section", "keys", "message"),
    [
        ("model", {"lora": {"rank": 2, "alpha": 32}}, "model.lora.alpha: 8"),
        ("model", {"quantize": None}, "model.quantize: nf4"),
        ("model", {"args": {"rms_norm_eps": 0.2}}, "rms_norm_eps: 0.1"),
        ("data", {"chat_template": "{{ messages }}"}, "another data.chat_template"),
    ],
)
def test_a_resume_with_another_model_is_refused(pool, qlora, tmp_path, section, keys, message):
    run, config = qlora
    shutil.copytree(run.folder, tmp_path / "run")
    with pytest.raises(InputError, match=message):
        pool.train(config | {section: config[section] | keys}, tmp_path / "run", resume=True)


def test_qlora_goes_on_to_dpo_directly_and_never_by_a_merge(pool, qlora, llama, tmp_path, built, mpt):  # noqa: F811
    run, _ = qlora
    dpo = pool.train(job(tmp_path, "dpo", {"hf": llama, "init_from": str(run.folder)}), tmp_path / "dpo")
    assert dpo.series("loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    origin = dpo.events("started")[0]["model_origin"]
    assert (origin["quantize"], origin["args"]) == ("nf4", {"rms_norm_eps": 0.1})
    mpt("export", run.folder, merged := str(tmp_path / "merged"), "--merge")
    with pytest.raises(InputError, match=r"erase that training.*init_from"):
        built(hf=merged, lora={}, quantize="nf4")
    with pytest.raises(InputError, match=r"model\.hf has other weights"):
        built(hf=merged, init_from=str(run.folder))
    assert built(hf=merged, lora={}).adapter_only


def test_an_onnx_file_is_not_written_as_a_folder(qlora, tmp_path, mpt):  # noqa: F811
    mpt.refuses("cannot write .onnx", "export", qlora[0].folder, tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


def test_a_class_keeps_its_row_of_the_head_and_a_resume_keeps_the_classes(pool, llama, tmp_path, built):
    config = job(tmp_path, "classification", {"hf": llama})
    run = pool.train(config, tmp_path / "run")
    renamed = [each | {"label": each["label"].replace("ant", "doe")} for each in RECORDS["classification"]]
    ours, before = built(renamed, hf=llama, init_from=str(run.folder)), run.weights()["score.weight"]
    assert ours.spec.class_names == ["bee", "cow", "doe"]
    assert ours.module.score.weight[:2].equal(before[1:])
    assert not any(ours.module.score.weight[2].equal(row) for row in before)
    write_records(Path(config["data"]["train"]["path"]), renamed)
    with pytest.raises(InputError, match="has learnt the classes"):
        pool.train(config, run.folder, resume=True)


def test_an_adapter_on_a_full_fine_tune_is_exported_only_merged(pool, llama, tmp_path, mpt):  # noqa: F811
    first = pool.train(job(tmp_path, "causal-lm", {"hf": llama}), tmp_path / "first")
    model = {"hf": llama, "init_from": str(first.folder), "lora": {}}
    run = pool.train(job(tmp_path, "causal-lm", model), tmp_path / "run")
    assert run.series("loss")[0] == pytest.approx(first.metrics["val_loss"], abs=1e-5)
    mpt.refuses("Export with --merge", "export", run.folder, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "settings", "kind"),
    [
        (
            "llama",
            NF4 | {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "o_proj"]},
            "nf4",
        ),
        ("gpt2", NF4, "nf4"),
        ("llama", {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}, None),
        ("llama", {"load_in_8bit": True}, "int8"),
    ],
)
def test_a_bitsandbytes_checkpoint_keeps_its_values(tmp_path, built, family, settings, kind):
    base, packed = save_family(family, tmp_path / "base"), tmp_path / "packed"
    options = {"quantization_config": transformers.BitsAndBytesConfig(**settings), "device_map": "cpu"}
    model_class(family).from_pretrained(base, **options).save_pretrained(packed)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(packed)
    ours = built(hf=str(packed), lora={}).module
    assert quantization_of(ours) == kind
    assert any("o_proj" in name for name in marked_layers(ours)) == (kind == "int8")
    assert all(is_mapped(layer.weight) for layer in marked_layers(ours).values())
    round_layers(ours)
    assert_same(ours, model_class(family).from_pretrained(packed, device_map="cpu").dequantize(), 2e-3)


def test_an_fp8_checkpoint_is_trained_on_its_values(llama, tmp_path, built):
    folder, theirs = shutil.copytree(llama, tmp_path / "fp8"), model_class("llama").from_pretrained(llama)
    weights = theirs.state_dict()
    for name in [name for name in weights if name.endswith("proj.weight")]:
        packed = (100 * weights[name]).to(torch.float8_e4m3fn)
        weights[name].copy_(packed.float() / 100)
        weights |= {name: packed, f"{name}_scale_inv": torch.full([n // 32 for n in packed.shape], 0.01)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    theirs.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    theirs.config.save_pretrained(folder)
    assert_same(built(hf=str(folder), lora={}).module, theirs, 1e-4)


def test_another_kind_of_quantizing_is_refused_with_the_way_on(llama, tmp_path, built):
    folder = shutil.copytree(llama, tmp_path / "awq")
    settings = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "awq"}
    }
    (folder / "config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=r"quantized with awq.*model\.quantize: nf4"):
        built(hf=str(folder), lora={})


def test_an_export_keeps_the_files_of_its_base_and_drops_the_outdated(pool, tmp_path, mpt):  # noqa: F811
    base = Path(save_family("bart", tmp_path / "base"))
    kept, dropped = (
        {"LICENSE", "preprocessor_config.json"},
        {"trainer_state.json", "tf_model.h5"},
    )
    for name in {*kept, *dropped, "README.md"}:
        (base / name).write_text("{}")
    model = {"hf": str(base), "args": {"token": "hf_secret"}}
    run = pool.train(job(tmp_path, "seq2seq", model), tmp_path / "run")
    mpt("export", run.folder, out := tmp_path / "out")
    assert {file.name for file in out.iterdir()} & (kept | dropped) == kept
    assert (out / "README.md").read_text() != "{}"  # the card of the export has taken its place
    assert not {"min_length", "no_repeat_ngram_size"} & set(
        json.loads((out / "generation_config.json").read_text())
    )
    described = [*out.iterdir(), *(run.folder / "pretrained").iterdir(), run.folder / "model.json"]
    assert not any(b"hf_secret" in file.read_bytes() for file in described)


def test_a_whisper_from_a_target_keeps_its_feature_extractor(tmp_path):
    sizes = {
        "d_model": 12,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
    }
    transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes)).save_pretrained(
        tmp_path / "base"
    )
    transformers.WhisperFeatureExtractor(hop_length=80).save_pretrained(tmp_path / "base")
    target = {"target": "tests.support.lora_models:speech_model", "args": {"folder": str(tmp_path / "base")}}
    everything_of("tests.support.toys:points", model=target)[1].save_assets(tmp_path)
    assert transformers.AutoFeatureExtractor.from_pretrained(tmp_path / "pretrained").hop_length == 80


def test_cache_dir_reaches_the_config_and_the_tokenizer(llama, tmp_path, built):
    repository, commit = tmp_path / "cache/models--someone--private", "a" * 40
    shutil.copytree(llama, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    ours = built(hf="someone/private", args={"cache_dir": str(tmp_path / "cache"), "local_files_only": True})
    assert ours.origin["revision"] == commit
