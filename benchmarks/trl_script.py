"""The scripts that `whole_command.py` times mpt against.

    python benchmarks/trl_script.py bare|trl MODEL PRECISION [DATA OUT]

bare  imports the libraries, and loads the model and its tokenizer
trl   a careful user's LoRA with TRL: no padding, no recomputation, a base in the job's precision
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

kind, name, precision, *files = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(
    name, dtype={"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
)
tokenizer = AutoTokenizer.from_pretrained(name)
if kind == "trl":
    import datasets
    import peft
    import trl

    def split(record):
        return {"prompt": record["messages"][:-1], "completion": record["messages"][-1:]}

    data = datasets.load_dataset("json", data_files=files[0], split="train").map(
        split, remove_columns="messages"
    )
    arguments = trl.SFTConfig(
        files[1],
        max_steps=8,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=2e-4,
        bf16=precision == "bf16",
        padding_free=True,
        max_length=None,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(
        model, arguments, train_dataset=data, processing_class=tokenizer, peft_config=adapter
    )
    trainer.train()
    trainer.save_model()
