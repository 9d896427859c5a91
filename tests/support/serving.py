"""`deltafold serve` as a process on loopback, and a small model that has learned a few chats by heart."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.models.families.qwen3_5 import qwen3_5
from support.decoding_models import SIZES

PATIENCE = 180  # seconds; only a fault takes so long
KEY = "the-key"

# Reasoning and calls in Qwen3.5's syntax. Of the tools it shows only the names, which keeps prompts short.
TEMPLATE = """\
{%- if tools %}
    {{- '<|im_start|>system\\n' ~ tools | map(attribute='function.name') | join(' ') ~ '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'system' and not loop.first %}{{ raise_exception('The system message is late.') }}{% endif %}
    {{- '<|im_start|>' ~ message.role ~ '\\n' }}
    {%- if message.reasoning_content %}{{ '<think>\\n' ~ message.reasoning_content ~ '\\n</think>\\n\\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\\n<function=' ~ call.function.name ~ '>\\n' }}
        {%- for key, value in call.function.arguments | items %}
            {{- '<parameter=' ~ key ~ '>\\n' ~ (value if value is string else value | tojson) ~ '\\n</parameter>\\n' }}
        {%- endfor %}
        {{- '</function>\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n<think>\\n' ~ ('\\n</think>\\n\\n' if enable_thinking is false else '') }}
{%- endif %}"""


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def user(text):
    return [{"role": "user", "content": text}]


RAIN = tool("rain", zip={"type": "string"}, days={"type": "integer"})
GREETING = [*user("Hi"), {"role": "assistant", "reasoning_content": "Be kind.", "content": "Grüße, 世界! Bye now."}]
CALL = {"type": "function", "function": {"name": "rain", "arguments": {"zip": "123", "days": 2}}}
ERRAND = [
    *user("Wet?"),
    {"role": "assistant", "reasoning_content": "Ask.", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "7"},
    {"role": "assistant", "reasoning_content": "So.", "content": "7 mm."},
]


def reciting_model():
    """It knows GREETING and ERRAND, and its MTP head guesses most of them, so rounds hold several tokens."""
    config = qwen3_5([False, True], **{**SIZES, "hidden_size": 48, "max_positions": 4096})
    tokenizer = runtime.Tokenizer.byte_level().with_template(TEMPLATE)
    batch = F.pack([tokenizer.encode_chat(GREETING), tokenizer.encode_chat(ERRAND, [RAIN])])
    optimizer, params = F.adamw(6e-3), models.init(config)
    loss = partial(models.loss, config, options=models.LossOptions(mtp_depth=2, mtp_weight=0.5))
    state, grad_fn = optimizer.init(params), F.value_and_grad(loss, has_aux=True)
    for _ in range(120):
        params, state, _ = F.step(optimizer, params, grad_fn(params, batch)[1], state)
    return runtime.Checkpoint(config, params, tokenizer)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


class Served:
    def __init__(self, port, process=None, log=None):
        self.port, self.process, self.log = port, process, log
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def client(self, key=KEY):
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0, timeout=PATIENCE, http_client=direct)

    def open(self, path, body=None, key=KEY, headers=()):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        content = json.dumps(body) if isinstance(body, dict) else body
        headers = dict(headers) | ({"Authorization": f"Bearer {key}"} if key else {})
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def ask(self, path, body=None, **options):
        """The status, and the answer's JSON or text."""
        connection = self.open(path, body, **options)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        return response.status, json.loads(text) if response.headers["content-type"] == "application/json" else text

    def metric(self, name):
        lines = re.findall(rf"^(?:deltafold:)?{name}(?:{{.*}})? (\S+)$", self.ask("/metrics")[1], re.MULTILINE)
        return sum(map(float, lines))

    def wait_until_idle(self):
        names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        eventually(lambda: not any(map(self.metric, names)))


@contextmanager
def serving(folder, *options):
    """The log goes into `folder`."""
    command = [sys.executable, "-m", "deltafold", "serve", "--port", "0", "--device", "cpu", *map(str, options)]
    log = folder / "server.log"
    with log.open("w") as file:
        process = subprocess.Popen(command, stderr=file, env=os.environ | {"DELTAFOLD_API_KEY": KEY})
    try:
        eventually(lambda: "Serving" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield Served(int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", log.read_text())[1]), process, log)
        process.terminate()
        assert process.wait(PATIENCE) == 0, log.read_text()
        assert "Traceback" not in log.read_text()
    finally:
        process.kill()
        process.wait()
