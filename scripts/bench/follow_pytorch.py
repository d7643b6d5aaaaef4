"""Train a model from scratch on real text, on the GPU, beside a plain PyTorch loop; then sample from it.

Both start from the same weights and see the same batches of installed source code. The reference is PyTorch in fp32.
Rounding makes any 16-bit run drift from it, so our limit is a multiple of the drift of PyTorch's own 16-bit run.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from measuring import GENERATE, TRAIN, RunError, exit_not_run, find_gpus, judge, mean_gap, print_table, read_lines, run
from source_text import gather, read_shard
from torch_peers import DEVICE, require_gpu
from workloads import SHAPES, sized

STEPS, BATCH, LENGTH = sized((200, 8, 512), (6, 2, 16))
RATE, WARMUP_STEPS, BETAS, DECAY = sized(3e-4, 3e-3), STEPS // 5, (0.9, 0.95), 0.1
PROMPT, NEW_TOKENS = "import os\n\n\ndef", sized(64, 4)
TABLE_ROWS = 5
# One run's drift is a noisy sample, and we also keep the residual stream in 16 bits, which autocast does not.
DRIFT_FACTOR = 4
# PyTorch's drift can be near zero by chance. This share of the fall in the loss is always allowed.
LEAST_LIMIT_SHARE = 0.005
SAMPLE_LIMIT = 0.03  # what tests/cli allows between 16-bit kernels


def optimizer_flags(rate: float) -> list[object]:
    """As in pytorch_losses."""
    flags = ["--lr", rate, "--lr-schedule", "constant", "--warmup-steps", WARMUP_STEPS, "--weight-decay", DECAY]
    return [*flags, "--beta1", BETAS[0], "--beta2", BETAS[1], "--grad-clip", 1, "--save-every", 0]


def our_flags(shape: str, folder: Path) -> list[object]:
    flags = ["--model", SHAPES / shape, "--from-scratch", "--device", "cuda", "--tokenizer", folder]
    flags += ["--data", folder / "train.bin", "--no-shuffle", "--batch-size", BATCH, "--seq-len", LENGTH]
    return [*flags, *optimizer_flags(RATE)]


def our_losses(shape: str, folder: Path, dtype: str) -> list[float]:
    flags = [*our_flags(shape, folder), "--steps", STEPS, "--dtype", dtype, "--out", folder / dtype, "--json"]
    flags += ["--loss-scale", 1024]  # low enough for fp16 to skip no step
    return [step["loss"] for step in read_lines(run([TRAIN, *flags])[0]) if "loss" in step]


def load(folder: str | Path) -> Any:
    """With no dropout."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE).eval()


def batches_of(ids: list[int], batch: int, length: int) -> Sequence[torch.Tensor]:
    return list(torch.tensor(ids, device=DEVICE).unfold(0, length + 1, length)[: STEPS * batch].split(batch))


def pytorch_losses(
    start: str | Path, batches: Sequence[torch.Tensor], rate: float, compute: torch.dtype
) -> list[float]:
    model = load(start)
    groups = [
        {"params": [weight for weight in model.parameters() if (weight.dim() > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, DECAY), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate, betas=BETAS)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / WARMUP_STEPS))
    scaler = torch.GradScaler(DEVICE, init_scale=1024, enabled=compute == torch.half)
    losses = []
    for batch in batches:
        with torch.autocast(DEVICE, None if compute == torch.float32 else compute, enabled=compute != torch.float32):
            logits = model(batch[:, :-1], use_cache=False).logits
        loss = F.cross_entropy(logits.float().flatten(0, 1), batch[:, 1:].flatten())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def print_curves(curves: dict[str, list[float]]) -> None:
    """The first step, and then means over stretches of steps."""
    stride = STEPS // TABLE_ROWS
    stretches = [(0, 1), *((start, start + stride) for start in range(0, STEPS, stride))]
    rows = [
        [f"{start + 1}-{end}", *(f"{statistics.fmean(curve[start:end]):.4f}" for curve in curves.values())]
        for start, end in stretches
    ]
    print_table(["loss in steps", *curves], rows)


def check_sample(model: Path) -> bool:
    """PyTorch must find the sampled tokens as likely as we did."""
    flags = ["--device", "cuda", "--max-new-tokens", NEW_TOKENS, "--ignore-eos", "--temperature", 0.7, "--json"]
    (sample,) = read_lines(run([GENERATE, "--model", model, "--prompt", PROMPT, *flags])[0])
    print(f"a sample: {PROMPT + sample['text']!r}")
    ids = torch.tensor([sample["prompt_ids"] + sample["token_ids"]], device=DEVICE)
    with torch.no_grad():
        losses = F.cross_entropy(load(model)(ids[:, :-1]).logits[0], ids[0, 1:], reduction="none")
    theirs = (-losses[-NEW_TOKENS:]).tolist()
    return judge("its log-probabilities and PyTorch's", mean_gap(sample["logprobs"], theirs), SAMPLE_LIMIT)


def follow(shape: str, folder: Path) -> bool:
    gpu = find_gpus()[0]
    dtype, compute = ("bf16", torch.bfloat16) if gpu.bf16 else ("fp16", torch.half)
    gather(folder, shape, STEPS * BATCH * LENGTH)
    run([TRAIN, *our_flags(shape, folder), "--steps", 0, "--dtype", "fp32", "--out", folder / "initial"])
    ours = our_losses(shape, folder, dtype)
    in_fp8 = {"ours, fp8": our_losses(shape, folder, "fp8")} if gpu.fp8 else {}
    batches = batches_of(read_shard(folder / "train.bin"), BATCH, LENGTH)
    exact, rounded = (pytorch_losses(folder / "initial", batches, RATE, each) for each in (torch.float32, compute))
    print_curves({"PyTorch, fp32": exact, f"PyTorch, {dtype}": rounded, f"ours, {dtype}": ours, **in_fp8})
    drift = mean_gap(rounded, exact)
    print(f"\nPyTorch's losses in {dtype} and in fp32: {drift:.2g} apart, on average")
    limit = max(DRIFT_FACTOR * drift, LEAST_LIMIT_SHARE * (exact[0] - min(exact)))
    follows = judge(f"ours in {dtype} and PyTorch's in fp32", mean_gap(ours, exact), limit)
    return check_sample(folder / dtype) and follows


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a folder in scripts/shapes")
    shape = parser.parse_args().shape
    if not find_gpus():
        exit_not_run("nvidia-smi lists no GPU")
    require_gpu()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        try:
            return follow(shape, Path(folder))
        except torch.OutOfMemoryError:
            exit_not_run("PyTorch's loop does not fit this GPU")
        except RunError as error:
            sys.exit(f"failed with {error}")


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
