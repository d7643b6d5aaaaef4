"""Load on generate --serve.

    serving.py speed MODEL [--peer LLAMA_SERVER MODEL.gguf] [FLAG...]
        16 clients stream 128 tokens after prompts of 128, beside our batch mode and the peer.
    serving.py schema MODEL [FLAG...]
        Batch mode with and without a JSON schema, for 1 prompt and for 16. Each run starts cold.
    serving.py soak MODEL [--seconds 600] [--clients 500] [FLAG...]
        Clients also leave, stall and send bad bodies. Fails if a finished answer is wrong or memory grows.

Other flags go to generate.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measuring import GENERATE, read_lines, run, write_lines

CLIENTS, TOKENS, ROUNDS = 16, 128, 3
IDLE_SECONDS, GROWTH_LIMIT = 3, 1.1
Row = dict[str, Any]


@contextlib.contextmanager
def started(command: list[str], port: int) -> Iterator[subprocess.Popen[bytes]]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            yield server
        finally:
            server.terminate()
            if server.wait():
                log.seek(0)
                sys.exit(f"{command[0]} ended with {server.returncode}:\n{log.read()[-4000:]}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def request_of(body: bytes) -> bytes:
    """HTTP/1.0, so that the response is not in chunks and ends with the connection."""
    head = f"POST /v1/completions HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


async def send(port: int, request: bytes, stall_s: float = 0, reads: int = -1) -> bytes:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(request)
        await asyncio.sleep(stall_s)
        return await reader.read(reads)


def objects_in(response: bytes) -> list[Row]:
    return [json.loads(line) for line in re.findall(rb"^(?:data: )?(\{.*)$", response, re.MULTILINE)]


def random_rows(rng: random.Random) -> list[Row]:
    return [{"prompt": rng.choices(range(100, 250), k=TOKENS), "max_tokens": TOKENS} for _ in range(CLIENTS)]


async def tokens_per_second(port: int, rows: list[Row]) -> float:
    fields = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    began = time.perf_counter()
    responses = await asyncio.gather(*(send(port, request_of(json.dumps(row | fields).encode())) for row in rows))
    seconds = time.perf_counter() - began
    return float(sum(objects_in(response)[-1]["usage"]["completion_tokens"] for response in responses) / seconds)


def batch_speed(model: list[str], rows: list[Row]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        prompts = write_lines(Path(scratch, "rows.jsonl"), ({"input_ids": row["prompt"]} for row in rows))
        stats = Path(scratch, "stats.json")
        run([GENERATE, *model, "--prompts", prompts, "--max-new-tokens", TOKENS, "--ignore-eos", "--stats", stats])
        figures = read_lines(stats.read_text())[0]
    return float(figures["new_tokens"] / figures["generate_s"])


def schema_cost(model: list[str]) -> None:
    """The list is so long that no answer ends early."""
    person = {"name": {"type": "string", "maxLength": 24}, "age": {"type": "integer"}, "role": {"enum": ["a", "b"]}}
    item = {"type": "object", "properties": person, "required": list(person), "additionalProperties": False}
    with tempfile.TemporaryDirectory() as scratch:
        schema = write_lines(Path(scratch, "schema.json"), [{"type": "array", "items": item, "minItems": TOKENS}])
        sampling = [*model, "--temperature", "1"]
        for count in (1, CLIENTS):
            rows = [{"prompt": row["prompt"][:8]} for row in random_rows(random.Random(0))[:count]]
            pairs = [
                (batch_speed(sampling, rows), batch_speed([*sampling, "--json-schema", str(schema)], rows))
                for _ in range(ROUNDS)
            ]
            free, bound = map(statistics.median, zip(*pairs, strict=True))
            print(f"{count} at once: {free:.1f} new tokens/s; with the schema {bound:.1f}, or {bound / free:.1%}")


def speed(model: list[str], peer: list[str] | None) -> None:
    port, rng, threads = free_port(), random.Random(0), str(len(os.sched_getaffinity(0)))
    servers = {"generate --serve": [GENERATE, *model, "--serve", str(port)]}
    if peer:
        sizes = ["--parallel", str(CLIENTS), "--ctx-size", str(CLIENTS * 4 * TOKENS), "--threads", threads]
        servers["llama-server"] = [peer[0], "--model", peer[1], "--host", "127.0.0.1", "--port", str(port), *sizes]
    speeds = collections.defaultdict(list)
    for _ in range(ROUNDS):
        rows = random_rows(rng)
        speeds["generate --prompts"].append(batch_speed(model, rows))
        for name, command in servers.items():
            with started(command, port):
                speeds[name].append(asyncio.run(tokens_per_second(port, rows)))
    for name, figures in speeds.items():
        print(f"{name}: {statistics.median(figures):.1f} new tokens/s, from {min(figures):.1f} to {max(figures):.1f}")


async def misbehave(port: int, rng: random.Random, body: Row, want: str) -> str:
    """One client's turn. Gives what became of it."""
    streams = rng.random() < 0.5
    kind = rng.choice(["finishes"] * 5 + ["leaves", "leaves late", "stalls", "half", "bad"])
    text = json.dumps(body | {"stream": streams}).encode()
    if kind == "bad":
        place = rng.randrange(len(text))
        text = text[:place] + rng.choice([b"", b"\xff", b"[" * 99, b'"', b"9" * 30]) + text[place + rng.randint(1, 9) :]
    request = request_of(text)
    if kind.startswith("leaves"):
        await send(port, request, stall_s=rng.random() / 10, reads=kind == "leaves late")
        return kind
    if kind == "half":
        await send(port, request[: rng.randrange(len(request))])
        return kind
    response = await send(port, request, stall_s=2 * IDLE_SECONDS * (kind == "stalls"))
    if kind == "bad" or response[9:12] == b"429":
        return f"{kind}: {response[9:12].decode()}"
    got = "".join(choice["text"] for part in objects_in(response) for choice in part.get("choices", []))
    return kind if got == want else "WRONG"


def resident_mib(process: int) -> float:
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


async def soak(port: int, process: int, seconds: float, clients: int) -> bool:
    rng, outcomes = random.Random(0), collections.Counter[str]()
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"enum": ["a", 1, None]}}}}
    extras: list[Row] = [{}, {"logprobs": 5, "echo": True}, {"response_format": schema}, {"frequency_penalty": 1}]
    bodies = [
        {"prompt": rng.choices(range(5, 50), k=rng.randint(1, 90)), "max_tokens": rng.randint(1, 30)}
        | rng.choice(extras)
        for _ in range(200)
    ]
    alone = [objects_in(await send(port, request_of(json.dumps(body).encode())))[0] for body in bodies]
    cases = [(body, answer["choices"][0]["text"]) for body, answer in zip(bodies, alone, strict=True)]
    end = time.monotonic() + seconds

    async def client() -> None:
        while time.monotonic() < end:
            outcomes[await misbehave(port, rng, *rng.choice(cases))] += 1

    running = asyncio.gather(*(client() for _ in range(clients)))
    sizes = []
    for _ in range(10):
        await asyncio.sleep(seconds / 10)
        sizes.append(resident_mib(process))
    await running
    print(dict(outcomes), "resident MiB:", [round(size) for size in sizes])
    return outcomes["finishes"] > 0 and not outcomes["WRONG"] and max(sizes[5:]) < GROWTH_LIMIT * max(sizes[:5])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("job", choices=["speed", "schema", "soak"])
    parser.add_argument("model")
    parser.add_argument("--peer", nargs=2)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=500)
    args, flags = parser.parse_known_args()
    model = ["--model", args.model, *flags]
    if args.job == "speed":
        return speed(model, args.peer)
    if args.job == "schema":
        return schema_cost(model)
    port = free_port()
    with started([GENERATE, *model, "--serve", str(port), "--idle-timeout", str(IDLE_SECONDS)], port) as server:
        passed = asyncio.run(soak(port, server.pid, args.seconds, args.clients))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
