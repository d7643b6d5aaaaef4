"""Measure what rounding and quantization cost on the CPU, as the perplexity of a real model on a real text.

The method is llama-perplexity's: the text is cut into windows, and the second half of each is scored.
If bitsandbytes is installed, it quantizes the same matrices, and those weights are scored in fp32.
"""

import argparse
import importlib.util
import math
import re
import statistics
import tempfile
from pathlib import Path

import torch
import transformers

from measuring import GENERATE, TRAIN, note_not_run, print_table, read_lines, run, write_lines

WINDOW = 512
SETTINGS = ["--dtype bf16", "--quantize int8", "--quantize nf4", "--quantize nf4 --dtype fp32"]


def losses(model: str | Path, windows: Path, flags: str) -> list[float]:
    scoring = ["--device", "cpu", "--prompts", windows, "--prompt-logprobs", "--max-new-tokens", 0]
    rows = read_lines(run([GENERATE, "--model", model, *scoring, *flags.split()])[0])
    return [-logprob for row in rows for logprob in row["prompt_logprobs"][WINDOW // 2 + 1 :]]


def row_of(name: str, rounded: list[float], exact: list[float]) -> list[str]:
    gaps = [a - b for a, b in zip(rounded, exact, strict=True)]
    rise, error = math.expm1(statistics.fmean(gaps)), statistics.stdev(gaps) / math.sqrt(len(gaps))
    return [name, f"{math.exp(statistics.fmean(rounded)):.3f}", f"{rise:.2%}", f"{error:.2%}"]


def through_bitsandbytes(name: str, folder: Path) -> Path:
    quantizer = importlib.import_module("bitsandbytes.functional")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer is not model.get_output_embeddings():
            codes, state = quantizer.quantize_4bit(layer.weight.data, blocksize=64, quant_type="nf4")
            layer.weight.data = quantizer.dequantize_4bit(codes, state).contiguous()
    model.save_pretrained(folder)
    return folder


def llama_rows(peer: Path, model: str, text: Path, windows: int, folder: Path) -> list[list[str]]:
    run([TRAIN, "--model", model, "--device", "cpu", "--steps", 0, "--gguf", "bf16", "--out", folder])
    run([peer.with_name("llama-quantize"), folder / "model.gguf", folder / "q4.gguf", "Q4_0"])
    found = []
    for file in ("model.gguf", "q4.gguf"):
        flags = ["-m", folder / file, "-f", text, "-c", WINDOW, "--chunks", windows]
        output, _ = run(["sh", "-c", '"$@" 2>&1', "sh", peer, *flags])
        found.append(float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[0]))
    return [["llama.cpp, BF16", f"{found[0]:.3f}", "-", "-"],
            ["llama.cpp, Q4_0", f"{found[1]:.3f}", f"{found[1] / found[0] - 1:.2%}", "-"]]  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the hub")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--peer", type=Path, help="a llama-perplexity, with llama-quantize beside it")
    args = parser.parse_args()
    ids = transformers.AutoTokenizer.from_pretrained(args.model)(args.text.read_text(), verbose=False).input_ids
    if len(ids) < args.windows * WINDOW:
        parser.error(f"{args.text} has only {len(ids) // WINDOW} windows of {WINDOW} tokens")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cut = ({"input_ids": ids[i * WINDOW : (i + 1) * WINDOW]} for i in range(args.windows))
        windows = write_lines(folder / "windows.jsonl", cut)
        exact = losses(args.model, windows, "--dtype fp32")
        rows = [row_of("--dtype fp32", exact, exact)]
        rows += [row_of(flags, losses(args.model, windows, flags), exact) for flags in SETTINGS]
        if importlib.util.find_spec("bitsandbytes"):
            theirs = through_bitsandbytes(args.model, folder / "bitsandbytes")
            rows.append(row_of("bitsandbytes, NF4", losses(theirs, windows, "--dtype fp32"), exact))
        else:
            note_not_run("bitsandbytes is not installed")
        if args.peer:
            rows += llama_rows(args.peer, args.model, args.text, args.windows, folder / "gguf")
    print_table(["setting", "perplexity", "rise", "its standard error"], rows)


if __name__ == "__main__":
    main()
