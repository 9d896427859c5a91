"""What HTTP costs: one mixed load on the bare engine, and then streamed through the server on the same engine.

    python benchmarks/serving.py [--model qwen3.5-4b] [--requests 256] [--passes 2]

The weights are random. Prompts and answers have 100 to 1,024 tokens each. The client is another process, which
needs only the standard library; its clock runs from the first connection to the last event.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import threading
import time
from itertools import product
from string import ascii_lowercase


def mixed_load(count: int, seed: int, shrink: int = 1) -> list[tuple[list[int], int]]:
    """Each request's prompt and answer length. Only the prompts change with the seed, so that no prefix is cached."""
    lengths, tokens = random.Random(0), random.Random(seed)
    sizes = [(lengths.randint(100, 1024) // shrink, lengths.randint(100, 1024) // shrink) for _ in range(count)]
    return [(tokens.choices(range(200), k=prompt), new) for prompt, new in sizes]


async def stream(port: int, prompt: list[int], new: int) -> tuple[int, int]:
    """The events and the characters of one answer."""
    options = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"prompt": prompt, "max_tokens": new, **options}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    writer.write(head.encode() + body)
    lines = [line async for line in reader]
    writer.close()
    assert b" 200 " in lines[0], lines
    *chunks, last = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    assert last["usage"]["completion_tokens"] == new and not last["usage"]["prompt_tokens_details"]["cached_tokens"]
    return len(chunks), sum(len(chunk["choices"][0]["text"]) for chunk in chunks)


async def client(port: int, load: list) -> None:
    began = time.perf_counter()
    answers = await asyncio.gather(*(stream(port, *request) for request in load))
    print(json.dumps([time.perf_counter() - began, *map(sum, zip(*answers, strict=True))]))


def wordy_tokenizer(vocabulary: int):
    """The presets' tokenizer with a word for every further id, so that each token has text to be decoded."""
    from deltafold.runtime.text.byte_level import byte_level_files
    from deltafold.runtime.text.tokenizer import Tokenizer

    files = byte_level_files()
    described = json.loads(files["tokenizer.json"])
    known = described["model"]["vocab"]
    known |= {token["content"]: token["id"] for token in described["added_tokens"]}
    words = ("\u0120" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))  # U+0120 is a space
    known |= dict(zip(words, range(len(known), vocabulary), strict=False))
    return Tokenizer(files | {"tokenizer.json": json.dumps(described).encode()}, [256])


def bare(engine, load: list) -> float:
    began = time.perf_counter()
    requests = [engine.submit(prompt, new, stop_tokens=[]) for prompt, new in load]
    while engine.busy:
        engine.step()
    assert [len(request.tokens) for request in requests] == [new for _, new in load]
    return time.perf_counter() - began


def over_http(catalog, load: list) -> tuple[float, int, int]:
    from deltafold.runtime.server.running import Server, bind

    results = []
    with bind("127.0.0.1", 0, False) as listener:
        server = Server(catalog, listener, len(load))
        command = [sys.executable, __file__, "--client", str(listener.getsockname()[1])]

        def ask() -> None:
            try:
                results.append(subprocess.run(command, input=json.dumps(load), stdout=subprocess.PIPE, text=True))
            finally:
                server.stop()

        threading.Thread(target=ask).start()
        server.run()
    results[0].check_returncode()
    return tuple(json.loads(results[0].stdout))


def compare(ckpt, engine, requests: int = 256, passes: int = 2, shrink: int = 1) -> float:
    """Print each pass, and return the server's share of the engine's speed. Call it in the engine's thread."""
    from deltafold.runtime.server.catalog import Catalog, Model

    tokenizer = ckpt.tokenizer or wordy_tokenizer(ckpt.config.vocab_size)
    catalog = Catalog(engine, ckpt.config, {"random": Model("random", None, tokenizer, ckpt.processor)})
    seeds = random.Random()
    bare(engine, [(prompt, 8) for prompt, _ in mixed_load(requests, seeds.getrandbits(60), shrink)])
    totals = [0.0, 0.0]
    for _ in range(passes):
        first, second = (mixed_load(requests, seeds.getrandbits(60), shrink) for _ in range(2))
        tokens = sum(new for _, new in first)
        alone = bare(engine, first)
        served, events, characters = over_http(catalog, second)
        totals = [totals[0] + alone, totals[1] + served]
        print(
            f"engine {tokens / alone:,.0f} new tokens/s, HTTP {tokens / served:,.0f}: {alone / served:.1%}"
            f" ({tokens / events:.1f} tokens and {characters / events:.1f} characters an event)",
            flush=True,
        )
    print(f"the server keeps {totals[0] / totals[1]:.1%} of the engine's speed", flush=True)
    return totals[0] / totals[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="qwen3.5-4b", help="a preset")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--passes", type=int, default=2)
    parser.add_argument("--shrink", type=int, default=1, help="divide all lengths by this")
    parser.add_argument("--client", type=int, metavar="PORT", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.client:
        asyncio.run(client(args.client, json.load(sys.stdin)))
        return
    from decoding import random_model

    from deltafold import runtime
    from deltafold.runtime.system.devices import choose_device, device_name

    device = choose_device("auto")
    print(f"{args.model} on {device_name(device)}", flush=True)
    ckpt = random_model(args.model, False, device)
    with runtime.Engine(ckpt, max_batch=args.requests, cache_tokens=2048 * args.requests // args.shrink) as engine:
        engine.warm_up()
        compare(ckpt, engine, args.requests, args.passes, args.shrink)


if __name__ == "__main__":
    main()
