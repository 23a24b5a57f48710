"""A tiny random model of each family that mpt loads in a way of its own, with a tokenizer of bytes."""

import torch

BOS, EOS, PAD, WORDS = 256, 257, 258, 264
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"vocab_size": WORDS, "initializer_range": 0.1}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 16, "bos_token_id": BOS, "eos_token_id": EOS}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 4}
QWEN35 = DECODER | {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": ("LlamaForCausalLM", DECODER | {"pad_token_id": PAD}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": WORDS, "n_embd": 64, "n_layer": 1, "n_head": 2, "eos_token_id": EOS}
        | {"initializer_range": 0.1},
    ),
    "qwen3-moe": ("Qwen3MoeForCausalLM", DECODER | EXPERTS),
    "qwen2-moe": ("Qwen2MoeForCausalLM", DECODER | EXPERTS | {"shared_expert_intermediate_size": 16}),
    "gpt-oss": ("GptOssForCausalLM", DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": DECODER, "vision_config": VISION, "mm_tokens_per_image": 4, "image_token_index": 261},
    ),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        {
            "text_config": DECODER | {"model_type": "mistral"},
            "vision_config": VISION | {"model_type": "pixtral"},
            "image_token_index": 261,
        },
    ),
    "qwen3.5": (
        "Qwen3_5ForConditionalGeneration",
        {
            "text_config": QWEN35,
            "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
            | {"out_hidden_size": 64, "num_position_embeddings": 16},
            "image_token_id": 260,
            "video_token_id": 261,
        },
    ),
    "bert": ("BertForMaskedLM", SIZES | {"pad_token_id": PAD}),
    "bart": (
        "BartForConditionalGeneration",
        {"vocab_size": WORDS, "d_model": 32, "init_std": 0.1, "forced_eos_token_id": None}
        | {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD, "decoder_start_token_id": EOS}
        | {f"{side}_layers": 1 for side in ("encoder", "decoder")}
        | {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
        | {f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
    ),
}


def model_class(family):
    import transformers

    return getattr(transformers, FAMILIES[family][0])


def save_family(family, folder):
    """A decoder's tokenizer has no padding token, and pads on the left."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<bos>", "<eos>", "<pad>"]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(pieces[BOS:])
    options = {"padding_side": "left"}
    if family in ("bert", "bart"):
        marks = [("<bos>", BOS), ("<eos>", EOS)]
        backend.post_processor = processors.TemplateProcessing("<bos> $A <eos>", special_tokens=marks)
        options = {"pad_token": "<pad>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", **options)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    kind = model_class(family)
    model = kind(kind.config_class(**FAMILIES[family][1]))
    if family == "bart":
        model.generation_config.update(min_length=56, no_repeat_ngram_size=1)
    model.save_pretrained(folder)
    return str(folder)
