"""GatedDeltaNet's two input projections as one node, in Triton's interpreter."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from deltafold import functional as F
from deltafold.functional.ops import fp8
from deltafold.functional.testing import operator_calls
from support.adapted import pair_sample

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)
TOLERANCE = operator_calls.TOLERANCES[torch.float16]


def sample(rows=9, change=None):
    function, (x, *projections) = pair_sample((512, 256), (4, 4), 5, rows, torch.float16, "cpu")
    if change:
        change(*projections)
    return function, (x, *projections)


def fused_and_errors(function, args, backend):
    from deltafold.functional.backends.cuda import linear_pair

    with (
        mock.patch.object(linear_pair, "_plain", wraps=linear_pair._plain) as plain,
        mock.patch.object(linear_pair, "_adapted", wraps=linear_pair._adapted) as adapted,
    ):
        errors = operator_calls.errors((function, args), backend)
    return plain.called or adapted.called, {name: error for name, error in errors.items() if not error <= TOLERANCE}


def only_last_parts(wide, narrow):
    del wide["lora"]["part0"], narrow["lora"]["part0"]


def unequal_ranks(wide, narrow):
    for pair in wide["lora"]["part0"], narrow["lora"]["part4"]:
        pair |= {"a": pair["a"][:2], "b": pair["b"][:, :2]}


def fp8_wide(wide, narrow):
    wide["weight"], wide["scale"] = fp8.quantize(wide["weight"])


def fp8_narrow(wide, narrow):
    fp8_wide(narrow, wide)


def plain_narrow(wide, narrow):
    del narrow["lora"]


def plain_wide(wide, narrow):
    del wide["lora"]


def both_plain(wide, narrow):
    del wide["lora"], narrow["lora"]


def with_bias(wide, narrow):
    narrow["bias"] = narrow["weight"][:, 0].clone()


@pytest.mark.parametrize(
    ("change", "fused"),
    [(change, True) for change in (None, only_last_parts, unequal_ranks, fp8_wide, both_plain)]
    + [(change, False) for change in (fp8_narrow, plain_narrow, plain_wide, with_bias)],
)
def test_the_pair_is_fused_only_where_that_is_right(backend, change, fused):
    function, (x, *projections) = sample(9 if change else 300, change)
    frozen = [{name: own.pop(name) for name in ("weight", "scale") if "scale" in own} for own in projections]

    def merged(x, own, run):
        return function(x, *F.tree.merge(own, frozen), run=run)

    assert fused_and_errors(merged, (x, projections), backend) == (fused, {})


@pytest.mark.parametrize("change", [None, both_plain])
@pytest.mark.parametrize("used", [0, 1])
def test_one_result_may_go_unused(backend, used, change):
    function, args = sample(9, change)
    assert fused_and_errors(lambda *args, run: function(*args, run=run)[used], args, backend) == (True, {})


@pytest.mark.parametrize("leading", [(), (0,), (1,), (2, 1, 3)])
@pytest.mark.parametrize("change", [None, both_plain])
def test_any_leading_axes(backend, leading, change):
    function, (x, *projections) = sample(torch.Size(leading).numel(), change)
    assert fused_and_errors(function, (x.view(*leading, 64), *projections), backend) == (True, {})


def test_plain_weights_follow_autocast(backend):
    function, args = sample(9, both_plain)
    with torch.autocast("cpu"):
        got, expected = (
            operator_calls.values_and_grads(function, args, F.Run(name)) for name in (backend, "reference")
        )
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_plain_weights_stay_plain_matmuls_under_a_transform(backend):
    function, (x, *projections) = sample(9, both_plain)
    results, tangents = torch.func.jvp(lambda x: function(x, *projections, run=F.Run(backend)), (x,), (x,))
    F.testing.assert_close(tangents, results, TOLERANCE)


def test_dropout_is_kept(backend):
    function, (x, wide, narrow) = sample()
    pair = narrow["lora"]["part0"]
    pair["spec"] = replace(pair["spec"], dropout=0.5)
    runs = F.Run(backend, key=1), F.Run("reference", key=1), F.Run(backend)
    got, expected, whole = (function(x, wide, narrow, run=run)[1] for run in runs)
    assert F.testing.relative_error(got, expected) < TOLERANCE
    assert F.testing.relative_error(got, whole) > 0.02
