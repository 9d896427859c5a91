"""Many clients, some of them rude; and lm-eval as a client."""

import asyncio
import json
import random
from collections import Counter

import pytest

from deltafold import runtime
from deltafold.runtime.checkpoint import hub
from support.decoding_models import words
from support.serving import KEY, PATIENCE, serving

CLIENTS, REQUESTS = 128, 2000


async def send(port, path, body=None):
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
    content = json.dumps(body) if body else ""
    headers = f"Host: localhost\r\nConnection: close\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(content)}"
    writer.write(f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\n{headers}\r\n\r\n{content}".encode())
    return reader, writer


async def answer_to(port, path, body=None):
    reader, writer = await send(port, path, body)
    lines = (await reader.read()).decode().split("\n")
    writer.close()
    assert lines[0].startswith("HTTP/1.1 200"), lines
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith(("{", "data: {"))]


async def load(port, cases, count, seed, tally):
    rng, left, stalled = random.Random(seed), iter(range(count)), []

    async def client(is_rude):
        for _ in left:
            body, expected = rng.choice(cases)
            body = body | {"stream": rng.random() < 0.7}
            if not is_rude:
                chunks = await answer_to(port, "/v1/completions", body)
                tally["right" if "".join(c["choices"][0]["text"] for c in chunks) == expected else "wrong"] += 1
                continue
            stalls = rng.random() < 0.3
            longer = (
                {"stream": True, "logprobs": 20, "echo": True} if stalls else {"max_tokens": 3000, "ignore_eos": True}
            )
            reader, writer = await send(port, "/v1/completions", body | longer)
            await reader.read(1) if (body | longer)["stream"] else await asyncio.sleep(rng.random() / 2)
            tally["stalled" if stalls else "hung up"] += 1
            if stalls:
                writer.transport.pause_reading()
                stalled.append(writer)
            else:
                writer.transport.abort()

    clients = asyncio.gather(*(client(number % 5 == 0) for number in range(CLIENTS)))
    while not clients.done():
        assert await answer_to(port, "/health") == [{"status": "ok"}]
        tally["health"] += 1
        await asyncio.wait([clients], timeout=0.05)
    await clients
    for writer in stalled:
        writer.transport.abort()


def test_2000_requests_leave_no_wrong_answer_no_page_and_no_memory_behind(folders, model_options, tmp_path):
    cases = []
    for name in "base", "one", "two":
        ckpt = runtime.load(folders / "base", adapter=None if name == "base" else folders / name)
        prompts = [words(seed, 70 if seed < 2 else 3 + seed) for seed in range(12)]
        for request in runtime.generate(ckpt, prompts, 4):
            cases.append(({"model": name, "prompt": request.prompt, "max_tokens": 4, "temperature": 0}, request.text))
    tally, memory = Counter(), []
    with serving(tmp_path, *model_options, "--max-batch", 64, "--cache-tokens", 4096) as server:
        for part in range(4):
            asyncio.run(asyncio.wait_for(load(server.port, cases, REQUESTS // 4, part, tally), PATIENCE))
            server.wait_until_idle()
            memory.append(server.metric("process_resident_memory_bytes") / 2**20)
        assert server.metric("http_requests_total") == REQUESTS
    print(dict(tally), "MiB:", memory)
    assert tally["wrong"] == 0 and tally["right"] + tally["stalled"] + tally["hung up"] == REQUESTS
    assert min(tally["stalled"], tally["hung up"]) > 50 and tally["health"] >= 4
    assert memory[-1] < 1.05 * memory[1]


QUESTIONS = [
    ("The capital of France is", ["Paris", "a naïve café", "Rome"], 0),
    ("Rivers flow into the", ["sky", "sea", "dry 沙漠"], 1),
    ("One, two, three,", ["nine", "blue", "four"], 2),
    ("The opposite of hot is", ["warm", "cold", "hot"], 0),
]
KINDS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "label"},
    "loglikelihood": {
        "doc_to_target": " {{choices[label]}}",
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    },
    "generate_until": {
        "doc_to_target": " {{choices[label]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 4, "do_sample": False},
    },
}


def test_lm_eval_gets_the_scores_of_its_own_hf_model(tmp_path, monkeypatch):
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    folder, file = str(hub.locate("HuggingFaceTB/SmolLM2-135M-Instruct", "a model")), tmp_path / "questions.jsonl"
    file.write_text("\n".join(json.dumps({"text": t, "choices": c, "label": n}) for t, c, n in QUESTIONS))

    def from_file(**_):
        return {"test": datasets.Dataset.from_json(str(file), cache_dir=str(tmp_path))}

    def evaluate(client, **arguments):
        shared = {"custom_dataset": from_file, "test_split": "test", "doc_to_text": "text"}
        tasks = [{"task": kind, "output_type": kind, **shared, **options} for kind, options in KINDS.items()]
        manager = TaskManager(include_defaults=False)
        return lm_eval.simple_evaluate(client, arguments, tasks, device="cpu", bootstrap_iters=0, task_manager=manager)

    with serving(tmp_path, "--model", folder, "--name", "smol", "--cache-tokens", 2048) as server:
        ours = evaluate("local-completions", model="smol", tokenizer=folder, base_url=f"{server.url}/completions")
        status, answer = server.ask(
            "/v1/chat/completions", {"messages": [], "tools": [{"type": "function", "function": {"name": "f"}}]}
        )
        assert status == 400 and "cannot take 'tools'" in answer["error"]["message"]
    theirs = evaluate("hf", pretrained=folder, dtype="float32")
    print(ours["results"], theirs["results"])
    for kind in KINDS:
        scores = {name: value for name, value in theirs["results"][kind].items() if isinstance(value, float)}
        assert scores and {name: ours["results"][kind][name] for name in scores} == pytest.approx(scores, rel=1e-4)
        for actual, expected in zip(ours["samples"][kind], theirs["samples"][kind], strict=True):
            for mine, wanted in zip(actual["filtered_resps"], expected["filtered_resps"], strict=True):
                assert mine == (wanted if isinstance(wanted, str) else (pytest.approx(wanted[0], abs=1e-3), wanted[1]))
