"""Fine-tune a real model on a real text, on the CPU. Does bf16 follow fp32 as closely as under PyTorch's autocast?"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

from follow_pytorch import STEPS, batches_of, optimizer_flags, print_curves, pytorch_losses
from measuring import TRAIN, mean_gap, read_lines, run, write_lines

BATCH, LENGTH, RATE = 2, 64, 5e-5


def our_losses(model: str, rows: Path, dtype: str) -> list[float]:
    flags = ["--model", model, "--device", "cpu", "--data", rows, "--no-shuffle", "--batch-size", BATCH, "--dropout", 0]
    flags += [*optimizer_flags(RATE), "--steps", STEPS, "--dtype", dtype, "--out", rows.with_name(dtype), "--json"]
    return [step["loss"] for step in read_lines(run([TRAIN, *flags])[0]) if "loss" in step]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the hub")
    parser.add_argument("text", type=Path)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    ids = transformers.AutoTokenizer.from_pretrained(args.model)(args.text.read_text(), verbose=False).input_ids
    if len(ids) <= STEPS * BATCH * LENGTH:
        parser.error(f"{args.text} needs more than {STEPS * BATCH * LENGTH:,} tokens")
    batches, curves = batches_of(ids, BATCH, LENGTH), {}
    with tempfile.TemporaryDirectory() as folder:
        rows = write_lines(
            Path(folder, "rows.jsonl"), ({"input_ids": row} for each in batches for row in each.tolist())
        )
        for dtype, compute in ("fp32", torch.float32), ("bf16", torch.bfloat16):
            curves[f"ours, {dtype}"] = our_losses(args.model, rows, dtype)
            curves[f"PyTorch, {dtype}"] = pytorch_losses(args.model, batches, RATE, compute)
    print_curves(curves)
    print()
    exact = curves.pop("PyTorch, fp32")
    for name, curve in curves.items():
        print(f"{name}: a step's loss is {mean_gap(curve, exact):.2g} from PyTorch's in fp32, on average")


if __name__ == "__main__":
    main()
