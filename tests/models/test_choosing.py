"""A large batch chooses its tokens some rows at a time, which must change none of them."""

import pytest

from deltafold import runtime
from deltafold.models.inference import choosing
from support.decoding_models import finish, random_model, words


@pytest.mark.parametrize("drafts", [0, 2])
def test_choosing_in_parts_gives_the_same_tokens(drafts, monkeypatch):
    def answers():
        with runtime.Engine(random_model(), drafts=drafts) as engine:
            requests = [
                engine.submit(words(n, 5 + n), 8, seed=n, temperature=0.3 * n, top_k=3 + n, presence_penalty=0.4 * n)
                for n in range(5)
            ]
            finish(engine)
        return [request.tokens for request in requests]

    expected = answers()
    monkeypatch.setattr(choosing, "ROWS_AT_ONCE", 2 * (drafts + 1))
    assert answers() == expected
