"""The chunked delta rule against the token recurrence in float64, where chunking is known to go wrong."""

from functools import partial

import pytest
import torch

from deltafold import functional as F
from support import recurrence


@pytest.mark.parametrize("backend", ["reference", "auto", "triton"], indirect=True)
@pytest.mark.parametrize("case", recurrence.CASES)
def test_values_states_and_gradients(case, backend):
    lengths = (1, 63, 64, 65) if case == "mild decay" else (128,) if case == "strong decay" else (200,)
    recurrence.assert_matches_recurrence(recurrence.inputs(case, lengths), backend, 1e-4)


def test_a_document_continues_from_its_final_state(backend):
    *tensors, _, initial = recurrence.inputs("mild decay", (70,))

    def rule(start, stop, state):
        context = F.pack([[0] * (stop - start)]).context
        return F.gated_delta_rule(*(x[:, start:stop] for x in tensors), context, state, run=F.Run(backend))

    first, state = rule(0, 9, initial)
    second, state = rule(9, 70, state)
    F.testing.assert_close((torch.cat([first, second], 1), state), rule(0, 70, initial), 1e-5)


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_gradients_match_differences(backend):
    rule = partial(F.gated_delta_rule, run=F.Run(backend))
    F.testing.check_grads(rule, *recurrence.inputs("mild decay", (3, 66), dims=(4, 6)))


@pytest.mark.parametrize(("argument", "message"), [(1, "q and k"), (4, "g and beta"), (6, "initial_state")])
def test_a_wrong_shape_is_named(argument, message):
    args = list(recurrence.inputs("mild decay", (3,)))
    args[argument] = args[argument][..., :1]
    with pytest.raises(F.InputError, match=message):
        F.gated_delta_rule(*args)
