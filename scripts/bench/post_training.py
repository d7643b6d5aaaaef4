"""Time a step of each objective of post-training, beside TRL's. Run it with scripts/trl.sh, or TRL is left out.

Both sides train in mixed precision with no recomputation, and take the same rows in order. The first step is not
counted. Ours includes its share of the reference's scores, which TRL works out in each step. Every group has a signal,
so none is skipped. Memory is the process's peak on the CPU, and the device's on a GPU.

With no --model the weights are random, and each byte of some made-up rows is a token.
"""

import argparse
import importlib.util
import json
import re
import shlex
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measuring import (
    MIB,
    TRAIN,
    describe,
    figure,
    find_machine,
    note_not_run,
    print_table,
    ratio,
    read_lines,
    run,
    write_lines,
)
from workloads import SHAPES, sized

GROUP, NEW_TOKENS, LORA_RANK = sized((8, 64, 16), (2, 3, 2))
LONG_PROMPT, SHORT_ANSWER = sized((1000, 50), (8, 2))
QUESTION_BYTES, SOLUTION_BYTES = sized((100, 110), (6, 4))  # about GSM8K's tokens, with a chat's markup
REWARD = "import json, sys\nfor line in sys.stdin: print(sum(json.loads(line)['token_ids']), flush=True)"
BATCHES = {"dpo": 4, "kto": 8, "grpo": 2, "grpo-lora": 2, "distillation": 8}
GPU_FACTOR = sized(8, 1)  # on the batches
HEADER = ["workload", "tokens", "our seconds", "TRL", "times as fast", "our MiB", "TRL"]


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_mib: float
    tokens: float = 0


def rows_for(kind: str, problems: list[dict[str, str]], chats: bool) -> list[dict[str, Any]]:
    """A rejected answer is the next problem's."""

    def turn(role: str, text: str) -> object:
        return [{"role": role, "content": text}] if chats else text

    rows: list[dict[str, Any]] = []
    for i, problem in enumerate(problems[:-1]):
        right, wrong = (turn("assistant", each["answer"]) for each in (problem, problems[i + 1]))
        answers: dict[str, dict[str, Any]] = {
            "dpo": {"chosen": right, "rejected": wrong},
            "kto": {"completion": wrong if i % 2 else right, "label": not i % 2},
        }
        rows.append({"prompt": turn("user", problem["question"]), **answers.get(kind, {})})
    return rows


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch, self.machine = args, scratch, find_machine(with_peer=False)
        self.model = args.model or self.random_model()
        gpu = self.machine.gpu
        self.dtype = args.dtype or ("fp16" if gpu and not gpu.bf16 else "bf16")

    def random_model(self) -> Path:
        text = write_lines(self.scratch / "text.jsonl", [{"text": "Some text"}])
        flags = ["--from-scratch", "--data", text, "--steps", 0, "--device", "cpu", "--out", self.scratch / "model"]
        run([TRAIN, "--model", SHAPES / "smollm2-135m", *flags])
        return self.scratch / "model"

    def problems(self, count: int) -> list[dict[str, str]]:
        if self.args.problems:
            return read_lines(self.args.problems.read_text())[:count]
        return [
            {"question": (f"{i} and " * 99)[:QUESTION_BYTES], "answer": (f" so {i}" * 99)[:SOLUTION_BYTES]}
            for i in range(count)
        ]

    def ours(self, rows: Path, batch: int, *flags: object) -> Timing:
        command = [TRAIN, "--model", self.model, "--data", rows, "--batch-size", batch, "--steps", self.args.steps]
        command += ["--no-shuffle", "--lr", 1e-6, "--dtype", self.dtype, "--recompute", "none", "--json", *flags]
        command += ["--device", "cuda" if self.machine.gpu else "cpu", "--out", self.scratch / "out", "--overwrite"]
        notes = self.scratch / "notes"
        output, usage = run(["sh", "-c", '"$@" 2>"$0"; status=$?; cat "$0" >&2; exit $status', notes, *command])
        steps, reference = read_lines(output)[1:], re.search(r"reference: scored in (\S+) s", notes.read_text())
        seconds = statistics.fmean(step["step_ms"] for step in steps) / 1e3
        return Timing(
            seconds + (float(reference[1]) / self.args.steps if reference else 0),
            steps[-1]["peak_bytes"] / MIB if self.machine.gpu else usage.peak_mib,
            statistics.fmean(step["tokens"] for step in steps),
        )

    def sampling_flags(self, group: int, new_tokens: int) -> list[object]:
        reward = shlex.join([sys.executable, "-c", REWARD])
        return ["--reward-command", reward, "--group-size", group, "--max-new-tokens", new_tokens]

    def trl(self, kind: str, rows: Path, batch: int) -> Timing | None:
        if self.args.ours:
            return None
        if not importlib.util.find_spec("trl"):
            note_not_run("TRL's side: this Python lacks what scripts/requirements-trl.txt names")
            return None
        job = {"kind": kind, "model": str(self.model), "rows": str(rows), "batch": batch, "steps": self.args.steps}
        job |= {"group": GROUP, "new_tokens": NEW_TOKENS, "lora_rank": LORA_RANK, "dtype": self.dtype}
        output, usage = run([sys.executable, Path(__file__).with_name("trl_peer.py"), json.dumps(job)])
        result = json.loads(output.splitlines()[-1])
        return Timing(statistics.fmean(result["seconds"][1:]), result["device_mib"] or usage.peak_mib)

    def compare(self, kind: str) -> list[str]:
        batch = BATCHES[kind] * (GPU_FACTOR if self.machine.gpu else 1)
        problems = self.problems(batch * self.args.steps + 1)
        rows = write_lines(self.scratch / "rows.jsonl", rows_for(kind, problems, chats=bool(self.args.model)))
        flags: dict[str, list[object]] = {
            "grpo": self.sampling_flags(GROUP, NEW_TOKENS),
            "grpo-lora": [*self.sampling_flags(GROUP, NEW_TOKENS), "--lora-rank", LORA_RANK],
            "distillation": ["--teacher", self.model, "--max-new-tokens", NEW_TOKENS],
        }
        return table_row(
            f"{kind}, {batch} rows", self.ours(rows, batch, *flags.get(kind, [])), self.trl(kind, rows, batch)
        )

    def group_of(self, size: int) -> Timing:
        """Random weights and no tokenizer, so that hardly an answer ends early."""
        ids = [[3 + (i * i + row) % 250 for i in range(LONG_PROMPT)] for row in range(self.args.steps)]
        rows = write_lines(self.scratch / "rows.jsonl", [{"input_ids": each} for each in ids])
        model = ["--model", SHAPES / "smollm2-135m", "--from-scratch"]
        return self.ours(rows, 1, *model, *self.sampling_flags(size, SHORT_ANSWER))


def table_row(name: str, ours: Timing, trl: Timing | None = None) -> list[str]:
    their_seconds, their_mib = (trl.seconds, trl.peak_mib) if trl else (None, None)
    numbers = map(figure, (ours.tokens, ours.seconds, their_seconds))
    return [name, *numbers, ratio(their_seconds, ours.seconds), figure(ours.peak_mib), figure(their_mib)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "kinds", nargs="+", choices=[*BATCHES, "groups"], help="groups: 2 and 8 answers to a long prompt"
    )
    parser.add_argument("--model", help="a folder or a hub name, with a chat template")
    parser.add_argument("--problems", type=Path, help='rows of "question" and "answer", as GSM8K has them')
    parser.add_argument("--steps", type=int, default=sized(4, 2))
    parser.add_argument("--dtype", choices=["bf16", "fp16", "fp32"])
    parser.add_argument("--ours", action="store_true", help="leave TRL out")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        rows = [bench.compare(kind) for kind in args.kinds if kind != "groups"]
        for size in (2, 8) if "groups" in args.kinds else ():
            rows.append(table_row(f"a group of {size}, {LONG_PROMPT} + {SHORT_ANSWER}", bench.group_of(size)))
    print(f"{describe(bench.machine)}, {bench.dtype}")
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
