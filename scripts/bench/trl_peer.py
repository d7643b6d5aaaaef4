"""TRL's side of post_training.py. It takes a job as JSON, and its last line has each step's seconds."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset  # type: ignore[import-untyped]
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from measuring import MIB, read_lines

NAMES = {"dpo": "DPO", "kto": "KTO", "grpo": "GRPO", "grpo-lora": "GRPO", "distillation": "Distillation"}
GPU = torch.cuda.is_available()


class Stopwatch(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.started = 0.0
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        if GPU:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.started)


def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [float(sum(ids)) for ids in completion_ids]


def make_trainer(job: dict[str, Any], scratch: str) -> Any:
    """A model that is frozen is held in 16 bits, which TRL is faster and leaner with."""
    name, half = NAMES[job["kind"]], {"bf16": torch.bfloat16, "fp16": torch.float16}.get(job["dtype"], torch.float32)

    def load(dtype: torch.dtype) -> Any:
        return AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)

    settings: dict[str, Any] = {"shuffle_dataset": False, "max_completion_length": job["new_tokens"]}
    extra: dict[str, Any] = {}
    if name == "GRPO":
        settings["num_generations"], extra["reward_funcs"] = job["group"], reward
    elif name == "Distillation":
        extra["teacher_model"] = load(half)
    else:
        settings, extra["ref_model"] = {"train_sampling_strategy": "sequential"}, load(half)
    if job["kind"] == "grpo-lora":
        extra["peft_config"] = LoraConfig(r=job["lora_rank"], target_modules="all-linear", task_type="CAUSAL_LM")
    config = getattr(trl, f"{name}Config")(
        output_dir=scratch,
        max_steps=job["steps"],
        per_device_train_batch_size=job["batch"] * (job["group"] if name == "GRPO" else 1),
        bf16=job["dtype"] == "bf16",
        fp16=job["dtype"] == "fp16",
        gradient_checkpointing=False,
        use_cpu=not GPU,
        save_strategy="no",
        report_to=[],
        **settings,
    )
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = Dataset.from_list(read_lines(Path(job["rows"]).read_text()))
    model = load(half if job["kind"] == "grpo-lora" else torch.float32)
    return getattr(trl, f"{name}Trainer")(model, args=config, train_dataset=rows, processing_class=tokenizer, **extra)


def main() -> None:
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as scratch:
        trainer = make_trainer(json.loads(sys.argv[1]), scratch)
        trainer.add_callback(stopwatch)
        trainer.train()
    device_mib = torch.cuda.max_memory_reserved() / MIB if GPU else 0
    print("\n" + json.dumps({"seconds": stopwatch.seconds, "device_mib": device_mib}))


if __name__ == "__main__":
    main()
