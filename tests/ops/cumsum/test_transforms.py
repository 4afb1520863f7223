"""Forward mode, torch.func and tracing, against the same transform of torch's own ops."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from fla_layers.ops import chunk_global_cumsum, cumsum, normed_cumsum
from tests.helpers import DEVICE
from tests.ops.covering import covering
from tests.oracles import running_sums

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:There is a performance drop")


def packed(x, backend):
    return chunk_global_cumsum(x, offsets=torch.tensor([0, 1, 3]), head_first=False, backend=backend)


def tangent_of(op, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(op(forward_ad.make_dual(x, x.cos()))).tangent


OPS = {
    "cumsum": (partial(cumsum, reverse=True), partial(running_sums, reverse=True)),
    "normed": (partial(normed_cumsum, dim=1), lambda x: x.cumsum(1) / x.sum(1, keepdim=True)),
    "packed": (packed, partial(running_sums, boundaries=[0, 1, 3])),
}
TRANSFORMS = {
    "dual": tangent_of,
    "grad": lambda op, x: grad(lambda x: op(x).square().sum())(x),
    "jacfwd": lambda op, x: jacfwd(op)(x),
    "jacrev": lambda op, x: jacrev(op)(x),
    "hessian": lambda op, x: hessian(lambda x: op(x).square().sum())(x),
    "vmap": lambda op, x: vmap(op)(torch.stack([x, x.exp()])),
    "batched gradients": lambda op, x: jacobian(op, x, vectorize=True),
    "traced": lambda op, x: make_fx(lambda x: op(x))(x)(x.exp()),
    "negative view": lambda op, x: op(torch.complex(x, x).conj().imag),
}


@covering(27, transform=list(TRANSFORMS), name=list(OPS), backend=["torch", "triton"])
def test_transform(backend, name, transform):
    (ours, plain), x = OPS[name], torch.rand(1, 3, 2, dtype=torch.float64, device=DEVICE)
    torch.testing.assert_close(*(TRANSFORMS[transform](op, x) for op in (partial(ours, backend=backend), plain)))
