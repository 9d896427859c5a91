"""Large float32 projections on oneDNN, against torch's own matmul."""

from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from deltafold import functional as F
from deltafold.functional.backends.cpu import matmul
from deltafold.functional.testing import operator_calls
from support.adapted import low_rank_sample

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture
def products(monkeypatch):
    """oneDNN on any CPU, and for small weights too. Records its calls."""
    monkeypatch.setattr(matmul, "SUITS_THIS_CPU", True)
    monkeypatch.setattr(matmul, "FEWEST_PRODUCTS", 1)
    with mock.patch.object(matmul, "_product", wraps=matmul._product) as product:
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
    assert max(operator_calls.errors((project, args)).values()) < 1e-5
    assert products.call_count == 3


def test_adapters_are_added(products):
    assert max(operator_calls.errors(low_rank_sample((8, 24), 4, 37, torch.float32, "cpu")).values()) < 1e-5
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
    with mock.patch.object(torch.ops.mkldnn, "_linear_pointwise", wraps=torch.ops.mkldnn._linear_pointwise) as onednn:
        for rows in range(257, 513):
            operator_calls.values_and_grads(project, (torch.ones(rows, 2), torch.ones(3, 2)), F.Run())
    assert {max(call.args[0].shape) for call in onednn.call_args_list} == {320, 384, 448, 512}


def test_the_backward_keeps_no_copy_of_the_input(products):
    x, weight, kept = random(37, 8).requires_grad_(), random(4, 8).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.data_ptr()), lambda _: None):
        project(x, weight, F.Run())
    assert products.called and kept == [x.data_ptr(), weight.data_ptr()]


@pytest.mark.filterwarnings("ignore")
def test_compilers_tracers_and_counters_see_torch_s_matmul(products):
    x, weight = random(32, 8), random(4, 8)

    def plain(x, weight):
        return F.linear({"weight": weight}, x)

    for traced in (
        torch.compile(plain, fullgraph=True, backend="eager"),
        torch.fx.symbolic_trace(plain),
        torch.jit.trace(plain, (x, weight), check_trace=False),
    ):
        assert torch.equal(traced(x, weight), x @ weight.T)
    with FlopCounterMode(display=False) as counter:
        plain(x, weight)
    assert counter.get_total_flops() == 2 * 32 * 8 * 4
    torch.testing.assert_close(plain(x, weight.to_sparse_csr()), x @ weight.T)
    torch.testing.assert_close(plain(torch.nested.nested_tensor([x, x[1:]]), weight)[0], x @ weight.T)
    assert not products.called


def test_other_dtypes_few_rows_and_torch_s_switch_leave_it_out(products, monkeypatch):
    x, weight = random(32, 8), random(4, 8)
    for args in (x.double(), weight.double()), (x.bfloat16(), weight.bfloat16()), (x[:2], weight), (x[0], weight):
        assert torch.equal(project(*args, F.Run()), project(*args, F.Run("reference")))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        project(x, weight.T, F.Run())
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    project(x, weight, F.Run())
    assert not products.called
