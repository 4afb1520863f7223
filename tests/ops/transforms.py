"""Each of torch's transforms, and what it must give: central differences of the float64 forward pass."""

import torch
from torch import func
from torch.autograd import forward_ad

from tests.helpers import assert_close


def scalar(op):
    """A function of all floating results that is curved, so that its second derivatives have two kinds of terms."""

    def loss(*inputs):
        results = [x.masked_fill(x == -torch.inf, 0) for x in op(*inputs) if x.is_floating_point()]
        return sum((x / 4).sin().sum() for x in results) + 0 * inputs[0].sum()

    return loss


def along_a_line(op, inputs):
    """The loss as a function of two numbers, which move all inputs."""
    first, second = ([(x * 7 + shift).cos().detach() for x in inputs] for shift in (0, 1))
    return lambda at: scalar(op)(*(x + at[0] * a + at[1] * b for x, a, b in zip(inputs, first, second, strict=True)))


def differences(f, at, step):
    return torch.stack([(f(at + step * unit) - f(at - step * unit)) / (2 * step) for unit in torch.eye(2).to(at)])


def gradient(f, at, **options):
    at = at if at.requires_grad else at.clone().requires_grad_()
    return torch.autograd.grad(f(at), at, **options)[0]


def _dual(f, at):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(at, torch.ones_like(at)))).tangent


def _dual_cotangent(f, at):
    loss = f(at.requires_grad_())
    with forward_ad.dual_level():
        cotangent = forward_ad.make_dual(torch.ones_like(loss), torch.ones_like(loss))
        return forward_ad.unpack_dual(torch.autograd.grad(loss, at, cotangent)[0]).tangent


def _batched_gradients(f, at):
    loss = f(at.requires_grad_())
    return torch.autograd.grad(loss, at, loss.new_tensor([1, 3]), is_grads_batched=True)[0].mean(0) / 2


def _vmap_then_backward(f, at):
    return gradient(lambda at: func.vmap(f)(at[None]).sum(), at)


def _double_backward(f, at):
    return torch.autograd.grad(gradient(f, at.requires_grad_(), create_graph=True).sum(), at)[0]


# By name: the transform, the order of its derivatives, and how many of their axes it sums.
TRANSFORMS = {
    "forward_ad": (_dual, 1, 1),
    "jvp": (lambda f, at: func.jvp(f, (at,), (torch.ones_like(at),))[1], 1, 1),
    "jacfwd": (lambda f, at: func.jacfwd(f)(at), 1, 0),
    "dual cotangent": (_dual_cotangent, 1, 0),
    "grad": (lambda f, at: func.grad(f)(at), 1, 0),
    "jacrev": (lambda f, at: func.jacrev(f)(at), 1, 0),
    "vmap": (lambda f, at: func.vmap(f)(torch.stack([at + 1, at]))[1], 0, 0),
    "vmap, then backward": (_vmap_then_backward, 1, 0),
    "batched gradients": (_batched_gradients, 1, 0),
    "create_graph": (lambda f, at: gradient(f, at, create_graph=True), 1, 0),
    "jvp by double backward": (lambda f, at: torch.autograd.functional.jvp(f, at, torch.ones_like(at))[1], 1, 1),
    "double backward": (_double_backward, 2, 1),
    "hessian": (lambda f, at: func.hessian(f)(at), 2, 0),
}
# Ours, and torch's own where they say which op lacks which rule.
REFUSALS = (
    "forward AD with aten::_fused_rms_norm_backward",
    "has no rule for",
    "has only first-order gradients",
    "forward AD with aten::silu_backward",
    "Batching rule not implemented for fla_layers::",
    "requires gradients, expected none with in_place=True",
    "which merging in place has not",
    "out= has no gradient",
)


def check_transforms(op, exact, inputs, must_work, tolerance, refusals=REFUSALS):
    """Each transform of `op` is right or refused by name. `exact` is `op` for float64 inputs."""
    at, f = inputs[0].new_zeros(2), along_a_line(op, inputs)
    true, origin = along_a_line(exact, [x.double() for x in inputs]), at.double()
    with torch.no_grad():
        truth = [true(origin), differences(true, origin, 1e-6)]
        truth.append(differences(lambda at: differences(true, at, 1e-5), origin, 1e-5))
    for name, (transform, order, summed) in TRANSFORMS.items():
        try:
            result = transform(f, at.clone())
        except (RuntimeError, ValueError) as error:
            assert name not in must_work, f"{name}: {error}"
            assert any(refusal in str(error) for refusal in refusals), f"{name}: {error}"
            continue
        expected = truth[order].sum(0) if summed else truth[order]
        assert result is not None, f"{name} gave no tangent"
        assert_close(result, expected, max(tolerance, 1e-3) if order == 2 else tolerance, name)
