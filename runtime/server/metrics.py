"""What `/metrics` shows. The names after the prefix are vLLM's, so that its dashboards carry over."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .engine_loop import EngineLoop

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    """Labels hold only names that the server was started with, and never a request's text."""

    def __init__(self, loop: EngineLoop, base: str) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, labelnames=["model_name"], registry=registry)
        histogram = partial(Histogram, labelnames=["model_name"], buckets=_SECONDS, registry=registry)
        self.prompt_tokens = counter("deltafold:prompt_tokens", "Tokens of prompts.")
        self.cached_tokens = counter("deltafold:prefix_cache_hits", "Tokens of prompts that were found in the cache.")
        self.queried_tokens = counter("deltafold:prefix_cache_queries", "Tokens of prompts that were looked up in it.")
        self.new_tokens = counter("deltafold:generation_tokens", "Tokens generated.")
        self.drafts = counter("deltafold:spec_decode_num_draft_tokens", "Drafts that were verified.")
        self.accepted = counter("deltafold:spec_decode_num_accepted_tokens", "Drafts that were accepted.")
        self.finished = counter(
            "deltafold:request_success", "Choices that were finished.", labelnames=["model_name", "finished_reason"]
        )
        self.responses = counter(
            "deltafold:http_requests", "Requests; 499 is a client that left.", labelnames=["status"]
        )
        self.first_token = histogram("deltafold:time_to_first_token_seconds", "From arrival to the first token.")
        self.between_tokens = histogram("deltafold:inter_token_latency_seconds", "A choice's mean time per token.")
        self.latency = histogram("deltafold:e2e_request_latency_seconds", "From arrival to the last token.")
        for name, text, value in [
            ("num_requests_running", "Choices in the batch.", lambda: loop.load["running"]),
            ("num_requests_waiting", "Choices that wait for a place in it.", lambda: loop.load["waiting"]),
            ("num_preemptions", "How often a choice was preempted.", lambda: loop.load["preemptions"]),
            ("kv_cache_usage_perc", "The share of pages in use.", lambda: 1 - loop.load["free_pages"] / loop.pages),
        ]:
            Gauge(f"deltafold:{name}", text, ["model_name"], registry=registry).labels(base).set_function(value)
