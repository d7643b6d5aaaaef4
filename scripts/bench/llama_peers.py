"""Time ./generate on the CPU beside llama.cpp and its forks, on one model with random weights, and print a table.

A peer is the path of a llama-bench that you have built, with llama-batched-bench and llama-quantize beside it.
Their Q8_0 stands beside --quantize int8, and their Q4_0 beside nf4. Both sides then have an 8-bit head.
All run warm and with flash attention. The peers do not sample, and one that can repack its weights at run time does.
"""

import argparse
import json
import random
import re
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from measuring import (
    GENERATE,
    TRAIN,
    RunError,
    describe,
    figure,
    find_machine,
    output_of,
    print_table,
    ratio,
    read_lines,
    run,
    write_lines,
)
from workloads import ID_RANGE, SHAPES


@dataclass(frozen=True)
class Job:
    name: str
    prompts: int
    prompt_tokens: int
    new_tokens: int


PREFILL, DECODE, BATCH = Job("prefill", 1, 512, 1), Job("decode", 1, 1, 128), Job("batch", 16, 128, 128)
THEIR_TYPES = {"bf16": "BF16", "int8": "Q8_0", "nf4": "Q4_0"}
ROWS = [(job, weights) for job in (PREFILL, DECODE, BATCH) for weights in THEIR_TYPES]
SECONDS_COLUMN = 9  # of llama-batched-bench's table


@dataclass(frozen=True)
class Bench:
    shape: str
    folder: Path
    threads: int
    runs: int

    def runs_of(self, job: Job) -> int:
        return 1 if job == BATCH else self.runs

    def model(self) -> Path:
        """As safetensors, and as GGUF in bf16."""
        path = self.folder / self.shape
        if not (path / "model.gguf").exists():
            flags = ["--steps", 0, "--device", "cpu", "--dtype", "bf16", "--out", path]
            rows = write_lines(self.folder / "rows.jsonl", [{"text": "No step reads this."}])
            run([TRAIN, "--model", SHAPES / self.shape, "--from-scratch", "--data", rows, *flags])
            run([TRAIN, "--model", path, "--gguf", "bf16", *flags])
        return path

    def gguf(self, peer: Path, weights: str) -> Path:
        source, path = self.model() / "model.gguf", self.model() / f"{weights}.gguf"
        if weights != "bf16" and not path.exists():
            tables = ["--output-tensor-type", "q8_0", "--token-embedding-type", "q8_0"]
            run([peer.with_name("llama-quantize"), *tables, source, path, THEIR_TYPES[weights]])
        return source if weights == "bf16" else path

    def ours(self, job: Job, weights: str) -> float:
        rng, stats = random.Random(0), self.folder / "stats.jsonl"
        rows = ({"input_ids": rng.choices(range(*ID_RANGE), k=job.prompt_tokens)} for _ in range(job.prompts))
        warmups = int(job != BATCH)
        flags: list[object] = ["--prompts", write_lines(self.folder / "prompts.jsonl", rows), "--stats", stats]
        flags += ["--max-new-tokens", job.new_tokens, "--ignore-eos", "--repeat", warmups + self.runs_of(job)]
        flags += ["--dtype", weights] if weights == "bf16" else ["--quantize", weights]
        stats.unlink(missing_ok=True)
        run([GENERATE, "--model", self.model(), "--device", "cpu", "--threads", self.threads, *flags])
        timed = read_lines(stats.read_text())[warmups:]
        if any(each["prompt_tokens"] != job.prompts * job.prompt_tokens for each in timed):
            raise RunError("a run that did not compute its whole prompts")
        counted = "prompt_tokens" if job == PREFILL else "new_tokens"
        return float(statistics.median(each[counted] / each["generate_s"] for each in timed))

    def theirs(self, peer: Path, job: Job, weights: str) -> float:
        flags = ["-m", self.gguf(peer, weights), "-t", self.threads]
        repacks = "-rtr" in output_of(peer, "--help")
        if job == BATCH:
            flags += ["-npl", job.prompts, "-npp", job.prompt_tokens, "-ntg", job.new_tokens, "-fa", "on"]
            flags += ["-c", job.prompts * (job.prompt_tokens + job.new_tokens), *(["-rtr"] if repacks else [])]
            output, _ = run(["sh", "-c", '"$@" 2>&1', "sh", peer.with_name("llama-batched-bench"), *flags])
            seconds = re.findall(r"^\| +\d.*", output, re.MULTILINE)[-1].split("|")[SECONDS_COLUMN]
            return job.prompts * job.new_tokens / float(seconds)
        flags += ["-p", job.prompt_tokens, "-n", 0] if job == PREFILL else ["-p", 0, "-n", job.new_tokens]
        output, _ = run([peer, *flags, "-fa", 1, *(["-rtr", 1] if repacks else []), "-r", self.runs, "-o", "json"])
        report = json.loads(output[output.index("{") : output.rindex("}") + 1])  # a fork prints notes around it
        return float(statistics.median(report["samples_ts"]))


def main(words: list[str]) -> bool:
    parser = argparse.ArgumentParser(prog="bench.py llama.cpp", description=__doc__)
    parser.add_argument("words", nargs="*", help="run the rows whose names have all these words: prefill int8")
    parser.add_argument("--peer", type=Path, action="append", default=[], help="a llama-bench; give it for each peer")
    parser.add_argument("--shape", default="smollm2-360m", help="a Llama in scripts/shapes")
    parser.add_argument("--runs", type=int, default=3, help="the median of so many counts; a batch runs once")
    parser.add_argument("--inputs", type=Path, help="keep the models in this folder for the next run")
    args = parser.parse_args(words)
    chosen = [(job, weights) for job, weights in ROWS if set(args.words) <= {job.name, weights}]
    if not chosen:
        parser.error("no row has those words; there are:\n  " + "\n  ".join(f"{j.name} {w}" for j, w in ROWS))
    machine, rows = find_machine(with_peer=False), []
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.shape, args.inputs or Path(folder), machine.threads, args.runs)
        bench.folder.mkdir(parents=True, exist_ok=True)
        for job, weights in chosen:
            try:
                theirs = [bench.theirs(peer.resolve(), job, weights) for peer in args.peer]
                our = bench.ours(job, weights)
            except (RunError, OSError) as error:
                print(f"{job.name} {weights} failed with {error}", file=sys.stderr)
                return False
            rows.append([f"{job.name} {weights}", *map(figure, [our, *theirs]), ratio(our, max(theirs, default=0))])
            print(*rows[-1], sep="  ", file=sys.stderr)
    print(describe(machine))
    print_table([f"{args.shape}, tokens/s", "ours", *map(str, args.peer), "ratio to the best"], rows)
    return True
