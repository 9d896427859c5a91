"""GatedDeltaNet between its projections, which is the part that back ends run as one node."""

from torch.nn.functional import softplus

from deltafold import functional as F
from deltafold.functional.backends.triton.layer_shapes import DeltaHeads
from deltafold.functional.core.dispatch import resolve
from deltafold.functional.core.numerics import widen


def gates_of(gates, params):
    b, a = widen(gates).chunk(2, -1)
    return -widen(params["a_log"]).exp() * softplus(a + params["dt_bias"]), b.sigmoid()


def gated_delta_net(projected, gates, params, context, key_dim, *, run=F.Run()):
    backend = resolve(run.backend, projected.device.type)
    if backend == "triton":
        from deltafold.functional.backends.cuda.delta_net import mixer

        return mixer(projected, gates, params, context, key_dim, run=run)
    if backend == "ascend":
        from deltafold.functional.backends.ascend.delta_net import mixer

        return mixer(projected, gates, params, context, key_dim)
    heads = DeltaHeads.of(params, key_dim)
    qkv, z = projected.tensor_split([heads.channels], -1)
    q, k, v = heads.split(F.causal_conv(qkv, params["conv"], context, run=run))
    q, k = F.l2_norm(q, run=run), F.l2_norm(k, run=run)
    out, _ = F.gated_delta_rule(q, k, v, *gates_of(gates, params), context, run=run)
    return F.gated_rms_norm(out, z.unflatten(-1, (-1, heads.value_dim)), params["norm"], run=run).flatten(2)
