"""Trains a Hugging Face job with `transformers.Trainer` or TRL's `SFTTrainer`, for mpt to be compared with.

They get mpt's first weights, tokens, batches, optimizer settings and precision, so they reach its loss.
"""

import os
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from mpt.bench.hf_workload import HfWorkload
from mpt.bench.trial import Trial
from mpt.bench.workload import OPTIMIZERS, write_events
from mpt.data.batches import IGNORE
from mpt.devices.kinds import is_host
from mpt.devices.local import DTYPES
from mpt.optim.schedule import build_schedule
from mpt.precision.placement import FrozenWeights
from mpt.runs.folder import RunFolder
from mpt.tasks.build import build_model


class _Recorder(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.start, self.seconds, self.losses = 0.0, list[float](), list[float | None]()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:  # reading it has waited for the device
            self.seconds.append(time.perf_counter() - self.start)
            self.losses.append(logs["loss"])


def run_hf_trainer(trial: Trial, folder: Path) -> None:
    """Train, and write the events that mpt would, so that one reader times both."""
    config, worker = trial.config, trial.workers[0]
    work = HfWorkload.build(config)
    model, device = build_model(config, work.data).module, torch.device(worker.device)
    if trial.pass_samples:
        # A careful user loads a LoRA job's base in the job's precision, so convert it before it is moved.
        FrozenWeights(model, device, config.precision.fp32_modules).settle(worker.precision)
    model.to(device)
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and module.can_generate():
            module.loss_type = "ForCausalLM"  # or Trainer counts GPT-2's first tokens among the targets
    recorder, trainer = _Recorder(), _trainer(trial, work, model, folder)
    trainer.add_callback(recorder)
    trainer.remove_callback(transformers.PrinterCallback)
    # The first pass of a process pays for set-up that would count against a short trial.
    with torch.autocast(device.type, DTYPES[worker.precision], enabled=worker.precision != "fp32"):
        total = model(input_ids=torch.zeros((1, 16), dtype=torch.int64, device=device)).logits.sum()
    total.backward()
    model.zero_grad()
    trainer.train()
    write_events(RunFolder(folder), model, config, worker.precision, recorder.seconds, recorder.losses)


def _trainer(trial: Trial, work: HfWorkload, model: Any, folder: Path) -> Any:
    from accelerate.state import AcceleratorState

    config, worker, tuned = trial.config, trial.workers[0], trial.pass_samples is not None
    per_pass = trial.pass_samples or config.train.batch_size_for()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # as a script that is run without torchrun
        os.environ.pop(name, None)
    os.environ["ACCELERATE_TORCH_DEVICE"] = worker.device
    AcceleratorState._reset_state(reset_partial_state=True)
    settings = {
        "output_dir": str(folder),
        "max_steps": config.train.steps,
        "per_device_train_batch_size": per_pass,
        "gradient_accumulation_steps": config.train.batch_size_for() // per_pass,
        "max_grad_norm": config.train.max_grad_norm or 0.0,
        "train_sampling_strategy": "sequential",
        "bf16": worker.precision == "bf16",
        "fp16": worker.precision == "fp16",
        "use_cpu": is_host(worker.device),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    section, trainable = config.optimizer, [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = OPTIMIZERS[str(section.name)](trainable, **section.options(), fused=True)
    schedule = build_schedule(config, work.order.steps_per_epoch, config.train.steps or 0)
    optimizers = optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    # A tuned Trainer gets like lengths together, to pad the least. TRL's joined rows are best left even.
    samples = work.samples(by_length=tuned and trial.runner == "Trainer")
    if trial.runner == "Trainer":
        arguments = transformers.TrainingArguments(**settings)
        arguments._n_gpu = min(arguments.n_gpu, 1)
        return transformers.Trainer(model, arguments, _padded, samples, optimizers=optimizers)
    import datasets
    import trl

    if tuned:
        settings |= {"gradient_checkpointing": False, "padding_free": per_pass > 1}
    arguments = trl.SFTConfig(**settings, max_length=None, dataset_kwargs={"skip_prepare_dataset": True})
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return trl.SFTTrainer(
        model,
        arguments,
        train_dataset=datasets.Dataset.from_list(samples),
        processing_class=work.tokenizer,
        optimizers=optimizers,
    )


def _padded(samples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    def column(rows: list[list[int]], fill: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, fill)

    return {
        "input_ids": column([sample["input_ids"] for sample in samples], 0),
        "attention_mask": column([[1] * len(sample["input_ids"]) for sample in samples], 0),
        "labels": column([sample["labels"] for sample in samples], IGNORE),
    }
