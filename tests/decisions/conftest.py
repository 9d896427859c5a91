import pytest

from deltafold import runtime
from support.decision_cases import EXAMPLES, varied_cases, write_jsonl


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder with train.jsonl and test.jsonl."""
    folder = tmp_path_factory.mktemp("decisions")
    write_jsonl(folder / "train.jsonl", varied_cases(6, seed=1))
    write_jsonl(folder / "test.jsonl", [*EXAMPLES, *varied_cases(1, seed=2)])
    return folder


@pytest.fixture(scope="session")
def run_training(data):
    """Two steps of four questions. A large `eps` keeps Adam from blowing rounding noise up to whole steps."""

    def train(out, on_step=None, **options):
        usual = {"data": data / "train.jsonl", "steps": 2, "batch": 4, "accumulate": 1, "lr": 0.01, "eps": 1e-3}
        return runtime.train(runtime.Settings(objective="decision", out=out, **usual | options), on_step=on_step)

    return train


@pytest.fixture(scope="session")
def trained(run_training, data):
    return run_training(data / "run", eval_data=data / "test.jsonl")
