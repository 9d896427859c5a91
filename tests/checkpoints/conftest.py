import pytest

from support.model_folders import release, write_folder
from support.oracles import random_qwen


@pytest.fixture(scope="session")
def published():
    """The tensors and config of a multimodal MoE model, with sizes that leave partial FP8 blocks."""
    return release(random_qwen(moe=True, multimodal=True, hidden_size=136, num_experts=3, moe_intermediate_size=72))


@pytest.fixture
def folder(tmp_path, published):
    return write_folder(tmp_path / "source", *published, shards=3)
