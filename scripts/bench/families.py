"""Time each family on the CPU beside eager transformers, in bf16, at a published width, and print a table.

A model is cut to two layers, or to one if it has experts, and its vocabulary in proportion, so that the head keeps its
share of the work. Weights and tokens are random. Training is a whole AdamW step on fp32 weights; a model with experts
trains a LoRA adapter on its attention instead, since a layer's optimizer state alone can take 20 GB.

    families.py [NAME...]    the names are keys of scripts/published_sizes.json
"""

import json
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from measuring import GENERATE, TRAIN, describe, figure, find_machine, print_table, ratio, read_lines, run, write_lines

PUBLISHED = json.loads((Path(__file__).resolve().parents[1] / "published_sizes.json").read_text())
USUAL = ["gemma2-2b", "gemma3-1b", "gemma4-e2b", "phi-4-mini", "smollm3-3b", "olmo3-7b", "granite-3.3-2b"]
USUAL += ["ministral3-3b", "redpajama-3b", "mixtral-8x7b", "qwen1.5-moe-a2.7b", "qwen3-30b-a3b", "gemma4-26b-a4b"]
ALTERNATING = ("gemma3_text", "gemma4_text", "olmo3")
BATCH, LENGTH = 2, 256
PROMPT_TOKENS, NEW_TOKENS = 8, 32
TIMED = 2  # runs, after one to warm up
ADAPTED = ["q_proj", "o_proj"]


def has_experts(config: dict[str, Any]) -> bool:
    return "moe_intermediate_size" in config or config["model_type"] == "mixtral"


def cut(published: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = published.get("text_config", published)
    layers = 1 if has_experts(config) else 2
    vocab = config["vocab_size"] * layers // config["num_hidden_layers"] // 128 * 128
    config |= {
        "num_hidden_layers": layers,
        "vocab_size": vocab,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if config["model_type"] in ALTERNATING:
        config["layer_types"] = ["sliding_attention", "full_attention"][-layers:]
    if config["model_type"] == "gemma4_text":
        config |= {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": vocab}
    return config


def ours(folder: Path, config: dict[str, Any]) -> list[float]:
    """Tokens a second in training and in decoding."""

    def rows(count: int, length: int) -> Path:
        ids = [random.choices(range(3, config["vocab_size"]), k=length) for _ in range(count)]
        return write_lines(folder / "rows.jsonl", ({"input_ids": row} for row in ids))

    model = ["--model", folder, "--from-scratch", "--device", "cpu", "--dtype", "bf16"]
    steps = ["--batch-size", BATCH, "--steps", 1 + TIMED, "--out", folder / "out", "--json"]
    steps += ["--lora-rank", 16, "--lora-targets", ",".join(ADAPTED)] if has_experts(config) else []
    run([TRAIN, *model, "--data", rows(BATCH, LENGTH), *steps])
    training = [step["tokens_per_s"] for step in read_lines((folder / "out/metrics.jsonl").read_text())]
    jobs = ["--max-new-tokens", NEW_TOKENS, "--ignore-eos", "--repeat", 1 + TIMED, "--stats", folder / "stats.jsonl"]
    run([GENERATE, *model, "--prompts", rows(1, PROMPT_TOKENS), "--json", *jobs])
    decoding = [job["new_tokens"] / job["generate_s"] for job in read_lines((folder / "stats.jsonl").read_text())]
    return [statistics.median(speeds[1:]) for speeds in (training, decoding)]


def peer(folder: str) -> None:
    """In a process of its own, whose last argument turns on torch_peers.py's autocast."""
    import torch
    from transformers.initialization import no_init_weights

    from torch_peers import build, greedy, measure, training_step

    adapts = has_experts(json.loads(Path(folder, "config.json").read_text()))
    with no_init_weights():
        model = build(folder, dtype=torch.bfloat16 if adapts else torch.float32)
    model.tie_weights()
    noise = 0.02 * torch.randn(2**20 + 1)  # drawing every weight would take longer than the timing
    for weight in model.parameters():
        for part in weight.data.view(-1).split(len(noise)) if weight.ndim > 1 else ():
            part.copy_(noise[: len(part)])
        if weight.ndim == 1:
            weight.data.fill_(1)
    ids = torch.randint(3, model.config.vocab_size, (BATCH, LENGTH))
    learner = model
    if adapts:
        from peft import LoraConfig, get_peft_model

        learner = get_peft_model(model, LoraConfig(r=16, target_modules=ADAPTED))
    measure(training_step(learner, learner, [{"input_ids": ids, "labels": ids}]), ids.numel(), (1, TIMED))
    model = (learner.unload() if adapts else model).bfloat16().eval()
    measure(lambda: greedy(model, ids[:1, :PROMPT_TOKENS], NEW_TOKENS), NEW_TOKENS, (1, TIMED))


def table_row(name: str) -> list[str]:
    config = cut(PUBLISHED[name])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        our = ours(Path(folder), config)
        reports = read_lines(run([sys.executable, __file__, "--peer", folder, "bf16"])[0])
    their = [1e3 * tokens / report["ms"] for tokens, report in zip((BATCH * LENGTH, NEW_TOKENS), reports, strict=True)]
    row = [name, *(cell for a, b in zip(our, their, strict=True) for cell in (figure(a), figure(b), ratio(a, b)))]
    print(*row, file=sys.stderr)
    return row


def main() -> None:
    if sys.argv[1:2] == ["--peer"]:
        return peer(sys.argv[2])
    if not set(sys.argv[1:]) <= set(PUBLISHED):
        sys.exit(__doc__)
    print(describe(find_machine()))
    header = ["width of", "training tokens/s", "transformers", "ratio", "decoding tokens/s", "transformers", "ratio"]
    print_table(header, [table_row(name) for name in sys.argv[1:] or USUAL])


if __name__ == "__main__":
    main()
