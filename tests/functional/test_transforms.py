"""`scan`, `remat` and `Kernel` against the same maths in plain torch, under every transform."""

import weakref

import pytest
import torch
from torch.func import grad, jacrev, vjp, vmap

from deltafold import functional as F


def _forward(w, x):  # NumPy, like Triton, cannot read a transform's wrapped tensors
    return torch.from_numpy(w.detach().numpy() * x.detach().numpy() ** 2), (w, x)


def _backward(saved, needs, dy):
    w, x, dy = (tensor.detach().numpy() for tensor in (*saved, dy))
    return torch.from_numpy((dy * x * x).sum(0)), torch.from_numpy(2 * dy * w * x)


kernel = F.Kernel(_forward, _backward)


def plain(w, x):
    return w * x * x


def loop(block, carry, layers, shared):
    for layer in layers:
        carry = block(layer, carry, shared)
    return carry


def recomputing_scan(*args):
    return F.scan(*args, run=F.Run(remat=True))


def network(scan, square):
    def block(layer, carry, shared):
        return {"x": (square(layer["w"], carry["x"]) + shared).sin(), "count": carry["count"] + 1}

    def f(params, x):
        out = scan(block, {"x": x, "count": 0}, params["layers"], params["bias"])
        return out["x"] * out["count"]

    return f


NETWORKS = {
    "kernel": network(loop, kernel),
    "remat": network(loop, F.remat(plain)),
    "remat of a kernel": network(loop, F.remat(kernel)),
    "scan": network(F.scan, plain),
    "recomputing scan of a kernel": network(recomputing_scan, kernel),
    "remat of a scan of a kernel": F.remat(network(F.scan, kernel)),
}
EXPECTED = network(loop, plain)


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


W, X, XS = random(4), random(2, 4), random(3, 2, 4)
PARAMS = {"layers": [{"w": w, "unused": 2 * w} for w in random(2, 4)], "bias": W}
ENSEMBLE = F.tree.map(lambda leaf: torch.stack([leaf, -2 * leaf], -1), PARAMS)


def total(f):
    return lambda params, x: f(params, x).cos().sum()


def backward_twice(f):
    x = X.clone().requires_grad_()
    out = f(PARAMS, x)
    return [torch.autograd.grad(out, x, dy, retain_graph=True) for dy in XS[:2]]


TRANSFORMS = {
    "no_grad": lambda f: torch.no_grad()(f)(PARAMS, X),
    "inference_mode": lambda f: torch.inference_mode()(f)(PARAMS, X),
    "autograd, twice": backward_twice,
    "value_and_grad": lambda f: F.value_and_grad(total(f))(PARAMS, X),
    "value_and_grad under no_grad": lambda f: torch.no_grad()(F.value_and_grad(total(f)))(PARAMS, X),
    "grad": lambda f: grad(total(f), (0, 1))(PARAMS, X),
    "vjp, twice": lambda f: list(map(vjp(f, PARAMS, X)[1], XS[:2])),
    "jacrev": lambda f: jacrev(f, (0, 1))(PARAMS, X),
    "vmap": lambda f: vmap(f, (None, 1))(PARAMS, XS.transpose(0, 1)),
    "vmap(grad)": lambda f: vmap(grad(total(f), (0, 1)), (None, 0))(PARAMS, XS),
    "vmap(grad) over weights": lambda f: vmap(F.value_and_grad(total(f)), (1, None))(ENSEMBLE, X),
    "vmap(vmap(grad))": lambda f: vmap(vmap(grad(total(f)), (None, 0)), (1, None))(ENSEMBLE, XS),
    "grad(vmap)": lambda f: grad(total(vmap(f, (None, 0))))(PARAMS, XS),
    "value_and_grad(vmap)": lambda f: F.value_and_grad(total(vmap(f, (None, 0))))(PARAMS, XS),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", NETWORKS)
def test_results_equal_plain_torch(name, transform):
    torch.testing.assert_close(TRANSFORMS[transform](NETWORKS[name]), TRANSFORMS[transform](EXPECTED))


def own_grad(f):
    return lambda *args: F.value_and_grad(f)(*args)[1]


def create_graph(f):
    x = X.clone().requires_grad_()
    (first,) = torch.autograd.grad(total(f)(PARAMS, x), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


def second_order(outer, inner):
    return lambda f: outer(lambda x: inner(lambda x: total(f)(PARAMS, x))(x).square().sum())(X)


SECOND_ORDER = {
    "create_graph": create_graph,
    "grad(grad)": second_order(grad, grad),
    "grad(value_and_grad)": second_order(grad, own_grad),
    "value_and_grad(grad)": second_order(own_grad, grad),
    "value_and_grad(value_and_grad)": second_order(own_grad, own_grad),
    "mixed, through a closure": lambda f: own_grad(lambda x: own_grad(lambda p: total(f)(p, x))(PARAMS)["bias"].sum())(
        X
    ),
}


@pytest.mark.parametrize("order", SECOND_ORDER)
@pytest.mark.parametrize("name", NETWORKS)
def test_second_derivatives_raise(name, order):
    with pytest.raises(NotImplementedError, match="no second derivative"):
        SECOND_ORDER[order](NETWORKS[name])


def test_second_derivatives_of_plain_torch_are_right():
    torch.testing.assert_close(second_order(own_grad, own_grad)(EXPECTED), second_order(grad, grad)(EXPECTED))
    torch.testing.assert_close(own_grad(lambda w: own_grad(lambda x: plain(w, x).sum())(X).sum())(W), 2 * X.sum(0))


def test_forward_mode_raises():
    for f in NETWORKS.values():
        with pytest.raises(NotImplementedError):
            torch.func.jvp(lambda x, f=f: f(PARAMS, x), (X,), (X.cos(),))


CAPTURING = {
    "remat": lambda w, x: F.remat(lambda x: plain(w, x))(x),
    "remat, a derived tensor": lambda w, x: (lambda half: F.remat(lambda x: plain(half + half, x))(x))(w / 2),
    "remat, returned as it is": lambda w, x: F.remat(lambda x: w)(x) * x * x,
    "remat, through a kernel": lambda w, x: F.remat(lambda x: kernel(w, x))(x),
    "remat, also an argument": lambda w, x: F.remat(lambda own, x: plain(own + w, x))(w, x) / 2,
    "scan": lambda w, x: F.scan(lambda _, x: plain(w, x), x, [{}]),
    "recomputing scan": lambda w, x: recomputing_scan(lambda _, x: plain(w, x), x, [{}]),
}
FIRST_ORDER = {
    "value_and_grad": lambda f: own_grad(total(f))(W, X),
    "grad": lambda f: grad(total(f))(W, X),
    "vjp": lambda f: vjp(lambda w: f(w, X), W)[1](X),
    "vmap": lambda f: vmap(f, (0, None))(X, X),
    "vmap(grad)": lambda f: vmap(grad(total(f)), (None, 0))(W, XS),
    "grad(vmap)": lambda f: grad(total(vmap(f, (None, 0))))(W, XS),
}


@pytest.mark.parametrize("transform", FIRST_ORDER)
@pytest.mark.parametrize("name", CAPTURING)
def test_a_captured_tensor_raises_or_keeps_its_gradient(name, transform):
    if name == "scan" and "vmap" in transform:  # here it is a plain loop
        torch.testing.assert_close(FIRST_ORDER[transform](CAPTURING[name]), FIRST_ORDER[transform](plain))
    else:
        with pytest.raises(F.InputError, match="closes over"):
            FIRST_ORDER[transform](CAPTURING[name])


@pytest.mark.parametrize("differentiate", [grad, own_grad])
def test_a_captured_constant_is_fine(differentiate):
    for f in CAPTURING.values():
        torch.testing.assert_close(differentiate(lambda x, f=f: f(W * 1, x).sum())(X), 2 * W * X)


@pytest.mark.parametrize(("remat", "alive"), [(False, 3), (True, 0)])
def test_recomputation_frees_what_a_layer_made(remat, alive):
    made = []

    def block(w, x):
        inner = w * x
        made.append(weakref.ref(inner.untyped_storage()))
        return inner.sin()

    def f(layers):
        out = F.scan(block, X, layers, run=F.Run(remat=remat))
        assert sum(storage() is not None for storage in made) == alive
        return out.sum()

    own_grad(f)([W] * 3)
    assert len(made) == 6 - alive and all(storage() is None for storage in made)


def test_a_kernel_is_told_what_is_needed_and_unused():
    seen = []

    def backward(saved, needs, d_sum, d_product):
        seen.append((saved, tuple(needs), d_sum))
        return d_product, None

    pair = F.Kernel(lambda a, b, note: ((a + b, a * b), (note,)), backward)
    for differentiate in grad, own_grad:
        differentiate(lambda a: pair(a, torch.ones(4), "kept")[1].sum())(torch.ones(4))
    assert seen == [(("kept",), (True, False, False), None)] * 2


def test_a_gradient_that_a_kernel_lacks_raises():
    halved = F.Kernel(_forward, lambda *args: _backward(*args)[:1])
    with pytest.raises(NotImplementedError, match="first 1 arguments"):
        grad(total(halved), 1)(W, X)


def test_value_and_grad_names_mistakes():
    with pytest.raises(F.InputError, match="'ids'"):
        F.value_and_grad(lambda params: params["w"].sum())({"w": W, "ids": torch.arange(2)})
    for f, has_aux in (torch.sin, False), (torch.sum, True), (lambda w: (w.sum(), {}), False):
        with pytest.raises(F.InputError, match="returns a scalar"):
            F.value_and_grad(f, has_aux)(W)
