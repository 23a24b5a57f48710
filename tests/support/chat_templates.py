"""Chat templates with the habits of the main model families, and a tiny Llama to try them on."""

import torch

CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"  # noqa: E501
TOOLS = "{% if tools %}<turn>tools\n{{ tools | tojson }}<end>{% endif %}"
INVITE = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"


def _each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


TEMPLATES = {
    # A line break follows each end marker.
    "qwen2": TOOLS + _each("<turn>{{ m.role }}\n{{ m.content }}" + CALLS + "<end>{{ '\\n' }}") + INVITE,
    # It trims, takes tools in the first turn, and writes a call in place of a turn's words.
    "llama3": "{{ bos_token }}"
    + _each(
        "<turn>{{ m.role }}\n{% if loop.first and tools %}{{ tools | tojson }}{% endif %}"
        "{% if 'tool_calls' in m %}" + CALLS + "{% else %}{{ m.content | trim }}{% endif %}<end>"
    )
    + INVITE,
    # Only the last turn has its reasoning, and it looks at how a user's turn ends.
    "qwen3": TOOLS
    + _each(
        "<turn>{{ 'tool' if m.content.endswith('</result>') else m.role }}\n"
        "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content.split('</think>')[-1] }}" + CALLS + "<end>{{ '\\n' }}"
    )
    + INVITE
    + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}",
    # The system's words go into the first turn, and the assistant is called model.
    "gemma": "{{ bos_token }}{% set system = messages | selectattr('role', 'eq', 'system') | list %}"
    "{% for m in messages if m.role != 'system' %}<turn>{{ m.role | replace('assistant', 'model') }}\n"
    "{{ system[0].content + ' ' if loop.first and system }}{{ m.content | trim }}<end>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>model\n{% endif %}",
    # No generation prompt, and the system's words and the tools move to the last question.
    "mistral": "{{ bos_token }}{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
    + _each(
        "{% if m.role == 'user' %}{{ tools | tojson if tools and m == asked[-1] }}[INST]"
        "{{ messages[0].content + ' ' if messages[0].role == 'system' and m == asked[-1] }}"
        "{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
        "{% elif m.role == 'assistant' %} {{ m.content }}" + CALLS + "{{ eos_token }}{% endif %}"
    ),
    # The end-of-text token follows the whole conversation. It knows nothing of tools.
    "phi": "{% for m in messages if m.role != 'tool' %}<turn>{{ m.role }}\n{{ m.content }}<end>{{ '\\n' }}"
    "{% endfor %}{{ '<turn>assistant\\n' if add_generation_prompt else eos_token }}",
    # Its generation prompt opens a think block that no turn has, and it joins arguments as a string.
    "deepseek": "{{ bos_token }}"
    + _each(
        "{% if m.role == 'assistant' %}<turn>{{ m.content.split('</think>')[-1] }}"
        "{% for c in m.tool_calls or [] %}"
        "{{ '<call>' + c.function.name + ' ' + c.function.arguments }}</call>"
        "{% endfor %}{{ eos_token }}{% else %}[{{ m.role }}]{{ m.content }}{% endif %}"
    )
    + "{% if add_generation_prompt %}<turn><think>\n{% endif %}",
    # The last answer and a call each have a stop token of their own, and <end> also closes reasoning.
    "gpt-oss": TOOLS
    + _each(
        "<turn>{{ m.role }}{% if m.tool_calls %} to=" + CALLS + "<wait>"
        "{% elif m.role == 'assistant' and loop.last and not add_generation_prompt %}"
        "{% if m.thinking %}:{{ m.thinking }}<end><turn>assistant{% endif %}:{{ m.content }}<return>"
        "{% else %}:{{ m.content }}<end>{% endif %}"
    )
    + "{% if add_generation_prompt %}<turn>assistant{% endif %}",
}
MARKERS = ["<turn>", "<end>", "<wait>", "<return>", "<call>", "</call>", "<think>", "</think>"]


def byte_tokenizer(template=None, around=None):
    """One token for each byte or marker. `around` is what it adds to a text, such as "<bos> $A"."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<bos>", "<eos>", *MARKERS[:4]])
    backend.add_tokens(MARKERS[4:])
    if around:
        ids = [("<bos>", 256), ("<eos>", 257)]
        backend.post_processor = processors.TemplateProcessing(single=around, special_tokens=ids)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


def save_llama(folder, template=None, around=None, **settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = byte_tokenizer(template, around)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 256, "eos_token_id": 257}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(max_position_embeddings=512, **sizes, **ids, **settings))
    model.save_pretrained(folder)
    return str(folder)
