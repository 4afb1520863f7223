import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from fla_layers.cli.training import muon
from fla_layers.cli.training.muon import BatchedMuon
from fla_layers.cli.training.parallel import placed_like
from tests.helpers import DEVICE, assert_close

SHAPES = [(24, 40), (40, 24), (24, 40), (32, 32), (24, 40), (40, 24), (2, 40), (24, 40)]


def stepped(kind, weights, gradients, **options):
    weights = [torch.nn.Parameter(x.clone()) for x in weights]
    optimizer = kind(weights, lr=0.02, weight_decay=0.5, **options)
    for step in gradients:
        for weight, gradient in zip(weights, step, strict=True):
            weight.grad = None if gradient is None else placed_like(weight, gradient)
        optimizer.step()
    return [x.detach() for x in weights], [optimizer.state[x] for x in weights]


def exact_updates(gradients):
    """The sum of a matrix's steps as weight decay leaves it, with the iteration run on float64 singular values."""
    momentum = total = 0
    for gradient in gradients:
        momentum = 0.95 * momentum + 0.05 * gradient.double()
        u, values, v = torch.linalg.svd(0.95 * momentum + 0.05 * gradient.double(), full_matrices=False)
        values = values / values.norm()
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        total = 0.99 * total - 0.02 * 0.2 * max(gradient.shape) ** 0.5 * (u * values) @ v
    return total


def test_stacks_take_the_steps_of_torchs_muon(monkeypatch):
    monkeypatch.setattr(muon, "MOST_ELEMENTS", 2 * 24 * 40)
    weights = [torch.randn(shape, device=DEVICE) for shape in SHAPES]
    # Of very different sizes, which one norm for a whole stack would show. The last has none.
    gradients = [[*(torch.randn_like(x) * 10.0**-n for n, x in enumerate(weights[:-1])), None] for _ in range(3)]
    ours, states = stepped(BatchedMuon, weights, gradients)
    theirs, their_states = stepped(torch.optim.Muon, weights, gradients, adjust_lr_fn="match_rms_adamw")
    torch.testing.assert_close(states, their_states, rtol=1e-6, atol=0)
    assert torch.equal(ours[-1], weights[-1])
    errors = torch.zeros(2)
    for n, weight in enumerate(weights[:-1]):
        updates, exact = [x[n] - weight * 0.99**3 for x in (ours, theirs)], exact_updates([x[n] for x in gradients])
        assert_close(*updates, 0.05)  # both round to bfloat16 fifteen times
        errors += torch.tensor([(x - exact).norm() / exact.norm() for x in updates])
    assert errors[0] < 1.2 * errors[1]


def test_a_gradient_of_zeros_only_decays_its_matrix():
    weights, gradient = torch.randn(2, 4, 6, device=DEVICE), torch.randn(4, 6, device=DEVICE)
    assert_close(stepped(BatchedMuon, weights, [[gradient * 0, gradient]])[0][0], 0.99 * weights[0], 1e-6)


def sharded_steps(group, weights, gradients):
    mesh = DeviceMesh.from_group(group, "cpu")
    shards = [distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None) for x in weights]
    return torch.stack([x.full_tensor() for x in stepped(BatchedMuon, shards, gradients)[0]])


@pytest.mark.slow
def test_sharded_matrices_get_the_bits_of_whole_ones(pool):
    weights, *gradients = torch.randn(4, 2, 7, 12)
    expected = torch.stack(stepped(BatchedMuon, weights, gradients)[0])
    assert all(torch.equal(result, expected) for result in pool.run(3, sharded_steps, weights, gradients))
