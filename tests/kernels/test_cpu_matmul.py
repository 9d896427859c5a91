"""Large float32 projections on oneDNN, against torch's own matmul."""

from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

from deltafold import functional as F
from deltafold.functional import samples
from deltafold.functional.backends import cpu_matmul
from support.adapted import low_rank_sample

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture
def products(monkeypatch):
    """oneDNN on any CPU, and for small weights too. Records its calls."""
    monkeypatch.setattr(cpu_matmul, "SUITS_THIS_CPU", True)
    monkeypatch.setattr(cpu_matmul, "FEWEST_PRODUCTS", 1)
    with mock.patch.object(cpu_matmul, "_product", wraps=cpu_matmul._product) as product:
        yield product


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def project(x, weight, run):
    return F.linear({"weight": weight}, x, run=run)


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[..., :1, :].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("leading", "inputs", "outputs"), [((32,), 24, 200), ((3, 19), 70, 5), ((17,), 1, 1)])
def test_results_and_gradients(products, layout, leading, inputs, outputs):
    args = layout(random(*leading, inputs)), layout(random(outputs, inputs))
    assert max(samples.errors((project, args)).values()) < 1e-5
    assert products.call_count == 3


def test_adapters_are_added(products):
    assert max(samples.errors(low_rank_sample((8, 24), 4, 37, torch.float32, "cpu")).values()) < 1e-5
    assert products.called


def changed_in_place(x, weight, run):
    return torch.autograd.grad(project(x, weight, run).mul_(2).sin().sum(), (x, weight))


def second_derivative(x, weight, run):
    first = torch.autograd.grad(project(x, weight, run).sin().sum(), (x, weight), create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in first), (x, weight))


def forward_mode(x, weight, run):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(value.detach(), value.detach().cos()) for value in (x, weight)]
        return [forward_ad.unpack_dual(project(*own, run)).tangent for own in (duals, (x, duals[1]))]


def batched_cotangents(x, weight, run):
    y = project(x, weight, run)
    return torch.autograd.grad(y, (x, weight), random(3, *y.shape), is_grads_batched=True)


def mapped_backward(x, weight, run):
    y = project(x, weight, run)
    return torch.func.vmap(lambda dy: torch.autograd.grad(y, (x, weight), dy))(random(3, *y.shape))


def frozen_weight(x, weight, run):
    """The input is then not kept, and may change."""
    y = project(stream := x.clone(), weight.detach(), run)
    return torch.autograd.grad(stream.add_(y).square().sum(), x)


@pytest.mark.parametrize("rows", [32, 37])
@pytest.mark.parametrize(
    "use", [changed_in_place, second_derivative, forward_mode, batched_cotangents, mapped_backward, frozen_weight]
)
def test_it_does_all_that_torch_s_matmul_does(products, use, rows):
    args = random(rows, 12).requires_grad_(), (random(12, 12) / 4).requires_grad_()
    F.testing.assert_close(use(*args, F.Run()), use(*args, F.Run("reference")), 1e-5)
    assert products.called


def test_row_counts_come_in_few_shapes(products):
    for rows in range(257, 513):
        assert project(torch.ones(rows, 2), torch.ones(3, 2), F.Run()).shape == (rows, 3)
    assert {len(call.args[0]) for call in products.call_args_list} == {320, 384, 448, 512}


def test_other_dtypes_few_rows_and_torch_s_switch_leave_it_out(products, monkeypatch):
    x, weight = random(32, 8), random(4, 8)
    for args in (x.double(), weight.double()), (x.bfloat16(), weight.bfloat16()), (x[:2], weight), (x[0], weight):
        assert torch.equal(project(*args, F.Run()), project(*args, F.Run("reference")))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        project(x, weight.T, F.Run())
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    project(x, weight, F.Run())
    assert not products.called
