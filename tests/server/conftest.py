import json
import warnings
from dataclasses import replace

import pytest

from deltafold import models, runtime
from support.decoding_models import perturbed
from support.serving import reciting_model, serving


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """`base`, and the adapters `one` and `two`, of different ranks."""
    root = tmp_path_factory.mktemp("served")
    runtime.save(reciting_model(), root / "base")
    settings = root / "base" / "generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"temperature": 3.0, "top_k": 40}))
    base = runtime.load(root / "base")
    for name, rank in ("one", 2), ("two", 4):
        adapter = perturbed(models.lora.init(base.config, rank=rank, alpha=rank), seed=rank)
        runtime.save_adapter(replace(base, params=models.lora.attach(base.params, adapter)), root / name)
    return root


@pytest.fixture(scope="session")
def ckpt(folders):
    return runtime.load(folders / "base")


@pytest.fixture(scope="session")
def model_options(folders):
    adapters = [f"--lora={name}={folders / name}" for name in ("one", "two")]
    return ["--model", folders / "base", "--name", "base", "--drafts", 2, *adapters]


@pytest.fixture(scope="session")
def server(folders, model_options):
    with serving(folders, *model_options, "--max-batch", 4, "--max-queue", 4) as served:
        yield served


@pytest.fixture
def client(server):
    with server.client() as opened:
        warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)  # of /v1/completions
        yield opened
