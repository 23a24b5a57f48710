"""A tiny random vision-language model of three families, each with its processor, and pictures for them."""

import numpy as np
import torch

from tests.support import families

SPECIAL = ["<bos>", "<eos>", "<pad>", "<image>", "<boi>", "<eoi>", "<fake_token_around_image>"]
SPECIAL += ["<end_of_utterance>", "<global-img>"]
IMAGE, BOI, EOI = 260, 261, 262
TEXT = families.DECODER | {"vocab_size": 272, "hidden_size": 32, "pad_token_id": 259}
TEXT |= {"bos_token_id": 257, "eos_token_id": 258}
VISION = families.VISION | {"num_hidden_layers": 2, "initializer_range": 0.3}


def template(image, start=""):
    """Like LLaVA's, it writes nothing of a content that is a string."""
    return (
        start + "{% for m in messages %}{{ m.role + ':\\n' }}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
        "{% endfor %}<eos>{% endfor %}{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
    )


def tokenizer(**options):
    """It puts <bos> first, and two line breaks are one token, so that Gemma's merge with their neighbours."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", *SPECIAL]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 257)])
    names = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **names, **options)


def idefics3(hf):
    """A wide picture is split into tiles."""
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = hf.Idefics3Processor(images, tokenizer(), 4, template("<image>", "<bos>"))
    config = hf.Idefics3Config(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION,
        image_token_id=IMAGE,
        pad_token_id=259,
    )
    return processor, config


def llava(hf):
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    processor = hf.LlavaProcessor(images, tokenizer(), 4, "default", template("<image>"), "<image>", 1)
    return processor, hf.LlavaConfig(
        text_config=dict(TEXT), vision_config=dict(VISION), image_token_index=IMAGE
    )


def gemma3(hf):
    marks = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    images = hf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    processor = hf.Gemma3Processor(
        images, tokenizer(extra_special_tokens=marks), template("<boi>", "<bos>"), 4
    )
    ids = {"image_token_index": IMAGE, "boi_token_index": BOI, "eoi_token_index": EOI}
    return processor, hf.Gemma3Config(text_config=TEXT, vision_config=VISION, mm_tokens_per_image=4, **ids)


FAMILIES = {"idefics3": idefics3, "llava": llava, "gemma3": gemma3}


def save_vlm(family, folder):
    import transformers

    processor, config = FAMILIES[family](transformers)
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # which starts at zero, and would hide the picture
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    return str(folder)


def save_picture(path, seed):
    from PIL import Image

    shape = [(20, 20, 3), (10, 30, 3)][seed % 2]
    Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)).save(path)
    return path.name
