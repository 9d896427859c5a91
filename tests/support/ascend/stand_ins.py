"""CPU kernels for the torch_npu operators that we call, registered behind the real wheel's schemas.

Each is our reading of the vendor's documents: it asserts the stated conventions and limits, and computes the stated
formula. Where the documents promise nothing, it returns NaN. Gradients go through the wheel's own derivative formulas.
"""

from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch_npu  # noqa: F401  (defines the schemas)
from torch.nn.functional import silu

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
LIBRARY = torch.library.Library("npu", "IMPL")
CALLS = Counter()


def borrow_derivative(operator):
    """The wheel attaches its formula to NPU tensors alone; a CPU tensor would get a zero gradient."""
    formula = torch.library.get_kernel(operator, "AutogradPrivateUse1")
    for key in ("AutogradCPU", "AutogradMeta"):
        LIBRARY.impl(operator, formula.call_boxed, key, with_keyset=True)


def stand_in(*, reads, derivative=False):
    """Register `f(a)`, where `a` holds the schema's arguments by name. Those it never `reads` must be defaults."""

    def register(f):
        operator = getattr(torch.ops.npu, f.__name__).default
        schema = operator._schema.arguments

        def kernel(*args, **keywords):
            given = dict(zip((argument.name for argument in schema), args, strict=False)) | keywords
            values = {argument.name: given.get(argument.name, argument.default_value) for argument in schema}
            for argument in schema:
                value = values[argument.name]
                if argument.name not in reads.split():
                    assert value == argument.default_value or not value, (
                        f"{f.__name__}: {argument.name} is not modelled"
                    )
            CALLS[f.__name__] += 1
            return f(SimpleNamespace(**values))

        LIBRARY.impl(operator, kernel, "CPU")
        if derivative:
            borrow_derivative(operator)
        return f

    return register


def one_float_type(*tensors, among=FLOATS):
    assert len({tensor.dtype for tensor in tensors}) == 1 and tensors[0].dtype in among


def dense_and_not_empty(*tensors):
    assert all(x.numel() for x in tensors), "an empty tensor is excluded"
    assert all(x.is_contiguous() for x in tensors), "a strided tensor is excluded"


@stand_in(reads="input dim")
def npu_swiglu(a):
    dense_and_not_empty(a.input)
    one_float_type(a.input)
    assert a.input.shape[a.dim] % 2 == 0
    gate, up = a.input.float().chunk(2, a.dim)
    return (silu(gate) * up).to(a.input.dtype)


@stand_in(reads="grad_output input dim")
def npu_swiglu_backward(a):
    dense_and_not_empty(a.grad_output, a.input)
    one_float_type(a.grad_output, a.input)
    assert a.input.shape[a.dim] * a.input.itemsize % 64 == 0
    gate, up = a.input.float().chunk(2, a.dim)
    slope = gate.sigmoid() * (1 + gate * (1 - gate.sigmoid()))
    return torch.cat([a.grad_output * up * slope, a.grad_output * silu(gate)], a.dim).to(a.input.dtype)


@stand_in(reads="permuted_tokens sorted_indices probs")
def npu_moe_token_unpermute(a):
    one_float_type(a.permuted_tokens, a.probs)
    dense_and_not_empty(a.permuted_tokens, a.sorted_indices, a.probs)
    assert a.sorted_indices.dtype == torch.int32 and a.probs.shape[1] <= 512
    assert a.sorted_indices.sort().values.tolist() == list(range(len(a.permuted_tokens)))
    return (a.permuted_tokens[a.sorted_indices].unflatten(0, a.probs.shape) * a.probs[..., None]).sum(1)


@stand_in(reads="x weight group_list split_item group_type group_list_type")
def npu_grouped_matmul(a):
    (left,), (right,) = a.x, a.weight
    one_float_type(left, right)
    assert left.numel() and a.split_item == 3 and a.group_list.dtype == torch.int64 and len(a.group_list) <= 1024
    sizes = (a.group_list if a.group_list_type == 1 else a.group_list.diff(prepend=torch.tensor([0]))).tolist()
    if a.group_type == 0:  # by rows: the left side may not be a transposed view
        assert left.is_contiguous() and (right.is_contiguous() or right.mT.is_contiguous())
        assert left.shape[1] < 65536 and max(right.shape[1:]) < 65536
        return [torch.cat([rows @ matrix for rows, matrix in zip(left.split(sizes), right, strict=True)])]
    assert a.group_type == 2 and left.T.is_contiguous() and right.is_contiguous()  # by the inner axis: here it must be
    pairs = zip(left.split(sizes, 1), right.split(sizes), strict=True)
    return [torch.stack([(x @ y) * (1.0 if len(y) else torch.nan) for x, y in pairs])]


def visible(queries, keys, a):
    """Which keys each query sees. Without a mask the mode is ignored."""
    everything = torch.ones(queries, keys, dtype=torch.bool)
    if a.atten_mask is None:
        return everything
    assert a.sparse_mode in (2, 3, 4) and a.atten_mask.dtype == torch.bool
    assert torch.equal(a.atten_mask, torch.ones(2048, 2048, dtype=torch.bool).triu_(1)), "True hides"
    if a.sparse_mode == 4:  # a band round the diagonal that ends at the bottom right
        return everything.tril(keys - queries + a.next_tockens).triu(keys - queries - a.pre_tockens)
    return everything.tril(keys - queries if a.sparse_mode == 3 else 0)


def probabilities(q, k, seen, scale):
    """[H, queries, keys] from [tokens, H, D]."""
    return (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~seen, -torch.inf).softmax(-1)


def packed_sequences(a):
    """For each sequence: its span, then q, k and v in float32 with the key heads repeated."""
    one_float_type(a.query, a.key, a.value)
    dense_and_not_empty(a.query, a.key, a.value)
    tokens, heads, dim = a.query.shape
    assert a.input_layout == "TND" and a.head_num == heads <= 256 and dim <= 768 and heads % a.key.shape[1] == 0
    ends = a.actual_seq_qlen
    assert ends == a.actual_seq_kvlen and len(ends) <= 1024 and ends[-1] == tokens, "cumulative ends"
    k, v = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (a.key, a.value))
    for start, end in pairwise([0, *ends]):
        assert start < end, "no leading zero"
        yield slice(start, end), a.query[start:end].float(), k[start:end], v[start:end]


ATTENTION = """query key value head_num input_layout atten_mask actual_seq_qlen actual_seq_kvlen sparse_mode
pre_tockens next_tockens"""


@stand_in(reads=f"{ATTENTION} scale", derivative=True)
def npu_fusion_attention(a):
    longest = max(end - start for start, end in pairwise([0, *a.actual_seq_qlen]))
    seen, out = visible(longest, longest, a), torch.empty_like(a.query)
    for span, q, k, v in packed_sequences(a):
        out[span] = torch.einsum("hqk,khd->qhd", probabilities(q, k, seen[: len(q), : len(q)], a.scale), v)
    statistics = torch.zeros(*a.query.shape[:2], 8)
    return out, statistics, statistics.clone(), out.new_empty(0), 0, 0, 0


@stand_in(reads=f"{ATTENTION} scale_value dy softmax_max softmax_sum softmax_in attention_in")
def npu_fusion_attention_grad(a):
    longest = max(end - start for start, end in pairwise([0, *a.actual_seq_qlen]))
    seen, (d_q, d_k, d_v) = visible(longest, longest, a), map(torch.empty_like, (a.query, a.key, a.value))
    for span, q, k, v in packed_sequences(a):
        p, d_out = probabilities(q, k, seen[: len(q), : len(q)], a.scale_value), a.dy[span].float()
        d_p = torch.einsum("qhd,khd->hqk", d_out, v)
        d_scores = p * (d_p - (p * d_p).sum(-1, keepdim=True)) * a.scale_value
        d_q[span] = torch.einsum("hqk,khd->qhd", d_scores, k)
        for grad, weights, x in ((d_k, d_scores, q), (d_v, p, d_out)):
            grad[span] = torch.einsum("hqk,qhd->khd", weights, x).unflatten(1, (grad.shape[1], -1)).sum(2)
    return d_q, d_k, d_v, d_q.new_empty(0), d_q.new_empty(0)


@stand_in(
    reads="""query key value input_layout num_heads num_key_value_heads scale block_table block_size actual_seq_lengths
    actual_seq_lengths_kv atten_mask sparse_mode"""
)
def npu_fused_infer_attention_score(a):
    one_float_type(a.query, a.key, a.value, among=(torch.bfloat16, torch.float16))
    dense_and_not_empty(a.query, a.key, a.value, a.block_table)
    tokens, heads, dim = a.query.shape
    assert a.input_layout == "TND" and a.num_heads == heads and heads // a.num_key_value_heads <= 64 and dim <= 256
    assert a.key.shape == a.value.shape and a.key.shape[1:] == (a.block_size, a.num_key_value_heads * dim)
    assert a.block_size <= 512 and a.block_size % 128 == 0 and a.block_table.dtype == torch.int32
    assert a.actual_seq_lengths[-1] == tokens, "the queries' lengths are cumulative ends"
    out, spans = torch.empty_like(a.query), pairwise([0, *a.actual_seq_lengths])
    for (start, end), pages, keys in zip(spans, a.block_table, a.actual_seq_lengths_kv, strict=True):
        assert 0 < end - start <= keys <= len(pages) * a.block_size, "with pages, the keys' lengths are not cumulative"
        k, v = (x[pages].flatten(0, 1)[:keys].unflatten(1, (-1, dim)) for x in (a.key, a.value))
        k, v = (x.float().repeat_interleave(heads // a.num_key_value_heads, 1) for x in (k, v))
        p = probabilities(a.query[start:end].float(), k, visible(end - start, keys, a), a.scale)
        out[start:end] = torch.einsum("hqk,khd->qhd", p, v)
    return out, torch.zeros(1)


def _grouped_shape(x, weight, *, group_list, group_type, **_):
    return [x[0].new_empty(*([len(group_list)] if group_type == 2 else []), len(x[0]), weight[0].shape[-1])]


def _attention_shapes(q, *_, **__):
    statistics = [q.new_empty(*q.shape[:2], 8, dtype=torch.float32) for _ in range(2)]
    return q.new_empty(q.shape), *statistics, q.new_empty(0), 0, 0, 0


# What each operator returns for meta tensors. The wheel's own answers are incomplete, and some need a device.
RESULT_SHAPES = {
    "npu_swiglu": lambda x, dim=-1: x.new_empty(*x.shape[:-1], x.shape[-1] // 2),
    "npu_swiglu_backward": lambda d_y, x, dim=-1: x.new_empty(x.shape),
    "npu_moe_token_unpermute": lambda rows, _, probs, *__: rows.new_empty(len(probs), rows.shape[1]),
    "npu_grouped_matmul": _grouped_shape,
    "npu_fusion_attention": _attention_shapes,
    "npu_fusion_attention_grad": lambda q, k, v, *_, **__: (*(x.new_empty(x.shape) for x in (q, k, v)), None, None),
    "npu_fused_infer_attention_score": lambda q, *_, **__: (q.new_empty(q.shape), q.new_empty(1)),
}
