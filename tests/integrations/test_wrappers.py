"""A patched model under the libraries that train, shrink, spread or compile it, whichever of the two comes first."""

import pytest
import torch
from accelerate import dispatch_model
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, Trainer

from fla_layers import patch, unpatch
from tests.helpers import DEVICE, relative_error
from tests.integrations.support import Oracle, assert_same, assert_same_gradients, both, stock_model, tokens
from tests.models.graphs import count_replays, real_on_a_gpu
from tests.models.support import LOSS, one_plain_step, separate_loss

FAMILIES = ["qwen3_5_text", "granitemoehybrid", "mamba2", "kimi_linear", "olmo_hybrid", "falcon_h1-options"]
LENGTHS = [5, 1, 6]
MAIN = 0 if DEVICE == "cuda" else "cpu"

some_families = pytest.mark.parametrize(
    "name", [*FAMILIES[:2], *(pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES[2:])]
)
either_order = pytest.mark.parametrize("is_patched_first", [True, False], ids=["patched first", "patched last"])
either_loss = pytest.mark.parametrize("return_logits", [True, False])


def combined(model, wrap, is_patched_first, **options):
    return wrap(patch(model, **options)) if is_patched_first else patch(wrap(model), **options)


def packed(ids):
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None].to(ids.device)
    return dict(input_ids=ids, labels=ids, position_ids=positions)


def assert_trains_on_packed_documents(model, oracle, return_logits, run=None):
    ids = tokens(1, sum(LENGTHS))
    ours, theirs = (run or model)(**packed(ids)), separate_loss(oracle, ids[0].split(LENGTHS))
    assert (ours.logits is not None) == return_logits
    assert_same(ours.loss, theirs, "loss")
    (ours.loss + theirs).backward()
    assert_same_gradients(model, oracle)


def assert_generates_as(model, oracle, **options):
    options |= dict(max_new_tokens=4, min_new_tokens=4, return_dict_in_generate=True, output_logits=True)
    output = model.generate(input_ids=tokens(2, 3), **options)
    assert_same(torch.stack(output.logits, 1), oracle(output.sequences).logits[:, 2:-1])


ADAPTERS = {
    "all-linear": dict(target_modules="all-linear"),
    "lm_head": dict(target_modules=["lm_head"]),
    "modules_to_save": dict(target_modules=r".*\.in_proj\w*|.*\.q_proj", modules_to_save=["lm_head", "norm", "conv1d"]),
}


def with_lora(model, adapters="all-linear"):
    """All that trains is moved at random, so that no path around it gives the same result."""
    options = ADAPTERS[adapters]
    if adapters == "all-linear" and model.config.model_type in ("mamba2", "falcon_h1"):
        options = options | dict(exclude_modules=["out_proj"])  # PEFT refuses it in these
    model = get_peft_model(model, LoraConfig(r=2, lora_alpha=2, task_type="CAUSAL_LM", **options))
    random = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data * 0 + 0.2 * torch.randn(weight.shape, generator=random).to(weight)
    return model.eval()


@some_families
@either_order
@pytest.mark.parametrize("adapters", ADAPTERS)
@pytest.mark.slow_if(lambda name, is_patched_first: (name == FAMILIES[0]) != is_patched_first)
def test_lora(name, adapters, is_patched_first):
    oracle, ids = Oracle(with_lora(stock_model(name), adapters)), tokens(1, 5)
    model = combined(stock_model(name), lambda x: with_lora(x, adapters), is_patched_first, return_logits=False)
    assert_trains_on_packed_documents(model, oracle, False)
    logits, plain = model(ids).logits, Oracle(stock_model(name))(ids).logits
    assert_same(logits, oracle(ids).logits)
    assert relative_error(logits, plain) > 0.01
    with model.disable_adapter():
        assert_same(model(ids).logits, plain)
    assert_same(model.merge_and_unload()(ids).logits, logits, "merged logits")


@pytest.mark.parametrize("name", [pytest.param(name, marks=real_on_a_gpu) for name in FAMILIES[:2]])
@either_order
@pytest.mark.slow_if(lambda name, is_patched_first: (name == FAMILIES[0]) != is_patched_first)
def test_steps_with_lora_are_replayed(name, is_patched_first, monkeypatch):
    replays, model = count_replays(monkeypatch), combined(stock_model(name), with_lora, is_patched_first)
    assert_generates_as(model, Oracle(with_lora(stock_model(name))), cuda_graph=True)
    assert len(replays) == 2
    with model.disable_adapter():
        assert_generates_as(model, Oracle(stock_model(name)), cuda_graph=True)
    assert len(replays) == 5


class FourBits(nn.Linear):
    """Like bitsandbytes' layer, it is a Linear whose `weight` is a column of bytes, with two weights in each."""

    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.step, self.bias = linear.weight.abs().max().item() / 7, linear.bias
        levels = (linear.weight.detach() / self.step + 8).round().byte().view(-1, 2)
        self.weight = nn.Parameter(levels[:, :1] * 16 + levels[:, 1:], requires_grad=False)

    def forward(self, x):
        levels = torch.cat([self.weight // 16, self.weight % 16], 1).view(self.out_features, self.in_features)
        return F.linear(x, (levels.to(x.dtype) - 8) * self.step, self.bias)


def with_qlora(model):
    for path, module in list(model.named_modules()):
        if type(module) is nn.Linear and path != "lm_head":
            model.set_submodule(path, FourBits(module))
    return with_lora(prepare_model_for_kbit_training(model))


@some_families
@either_order
@pytest.mark.slow_if(lambda name, is_patched_first: (name == FAMILIES[0]) != is_patched_first)
def test_qlora(name, is_patched_first):
    oracle = Oracle(with_qlora(stock_model(name)))
    model = combined(stock_model(name), with_qlora, is_patched_first, return_logits=False)
    assert_trains_on_packed_documents(model, oracle, False)
    assert_generates_as(model, oracle)


@some_families
@pytest.mark.parametrize("is_reentrant", [True, False])
@either_loss
@pytest.mark.slow_if(lambda name, is_reentrant, return_logits: (name == FAMILIES[0]) != (is_reentrant == return_logits))
def test_gradient_checkpointing(name, is_reentrant, return_logits):
    (model, oracle), calls = both(name, return_logits), []
    model.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    mixer = next(module for module in model.modules() if hasattr(module, "conv1d"))
    mixer.register_forward_pre_hook(lambda *_: calls.append(None))
    assert_trains_on_packed_documents(model, oracle, return_logits)
    assert len(calls) == 2


@some_families
@either_order
@pytest.mark.parametrize("elsewhere", ["disk", pytest.param("cpu", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_offloaded_layers(name, is_patched_first, elsewhere, tmp_path):
    stock, ids = stock_model(name), tokens(1, sum(LENGTHS))
    oracle, prefix = Oracle(stock), stock.base_model_prefix
    device_map = {f"{prefix}.{x}": elsewhere for x, _ in stock.base_model.named_children()} | {"lm_head": elsewhere}
    device_map[next(iter(device_map))] = MAIN
    if is_patched_first:
        model = dispatch_model(patch(stock), device_map, offload_dir=tmp_path)
    else:
        stock.save_pretrained(tmp_path)
        model = patch(
            AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "x")
        )
    for return_logits in (True, False):
        loss = model(**packed(ids), return_logits=return_logits).loss
        assert_same(loss, separate_loss(oracle, ids[0].split(LENGTHS)), "loss")
    assert_generates_as(model, oracle)
    assert all(weight.is_meta for weight in (*model.base_model.layers.parameters(), model.lm_head.weight))
    assert_same(unpatch(model)(ids).logits, oracle(ids).logits)


def test_data_parallel_is_refused():
    model = patch(stock_model("llama"))
    with pytest.raises(RuntimeError, match="cannot run under DataParallel"):
        for module in model.modules():
            module._replicate_for_data_parallel()  # as it does for each GPU


UNITS = {
    "layers": lambda model: [],
    "the decoder and the head": lambda model: [model.base_model, model.lm_head],
    "as accelerate does": lambda model: [
        model.get_input_embeddings(),
        [[x for name, x in model.base_model.named_children() if "norm" in name][-1], model.lm_head],
    ],
}


def sharded_gradients(group, model, batches, units, is_patched_first, return_logits):
    def shard(model):
        mesh = DeviceMesh.from_group(group, "cpu")
        for unit in (*model.base_model.layers, *UNITS[units](model), model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=not isinstance(unit, list))
        return model

    model.train().gradient_checkpointing_enable()
    model, inputs = combined(model, shard, is_patched_first, return_logits=return_logits), packed(batches[group.rank()])
    with torch.no_grad():
        assert (model(**inputs).logits is not None) == return_logits
    for _ in range(2):
        model(**inputs).loss.backward()
    return [weight.grad.full_tensor() for weight in model.parameters()]


@pytest.mark.parametrize("name", FAMILIES[:3])
@pytest.mark.parametrize("units", UNITS)
@either_order
@either_loss
@pytest.mark.slow_if(
    lambda name, units, return_logits: (
        FAMILIES.index(name) != list(UNITS).index(units) or (return_logits and units != "layers")
    )
)
@pytest.mark.slow_if(
    lambda is_patched_first, return_logits, units: units == "layers" and is_patched_first != return_logits
)
def test_fsdp2(pool, name, units, is_patched_first, return_logits):
    model, batches = stock_model(name), tokens(2, 1, sum(LENGTHS))
    oracle = Oracle(model)
    sum(separate_loss(oracle, ids[0].split(LENGTHS)) for ids in batches).backward()  # twice the ranks' mean
    for found in pool.run(2, sharded_gradients, model.cpu(), batches.cpu(), units, is_patched_first, return_logits):
        for gradient, (path, weight) in zip(found, oracle.model.named_parameters(), strict=True):
            assert_same(gradient, weight.grad, path)


QUICKLY_COMPILED = [("qwen3_5_text", "whole", "packed", "aot_eager")]


@pytest.mark.parametrize(
    ("name", "part", "case", "backend"),
    [
        *(
            (name, part, case, "aot_eager")
            for name in FAMILIES[:3]
            for part in ("whole", "layers")
            for case in ("packed", "padded")
        ),
        ("qwen3_5_text", "whole", "packed", "inductor"),
        ("granitemoehybrid", "layers", "padded", "inductor"),
    ],
)
@pytest.mark.slow_if(lambda name, part, case, backend: (name, part, case, backend) not in QUICKLY_COMPILED)
def test_the_compiler_needs_no_graph_break(name, part, case, backend):
    torch.compiler.reset()
    model, oracle = both(name, return_logits=False)
    for module in [model.train()] if part == "whole" else model.train().base_model.layers:
        module.compile(fullgraph=True, backend=backend)
    if case == "packed":
        assert_trains_on_packed_documents(model, oracle, False)
        return
    ids, mask = tokens(2, 6), torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0]], device=DEVICE)
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    ours = model(ids, attention_mask=mask, labels=labels, use_cache=False)
    theirs = separate_loss(oracle, [ids[0, 2:], ids[1, :5]])
    assert ours.logits is None
    assert_same(ours.loss, theirs, "loss")
    (ours.loss + theirs).backward()
    assert_same_gradients(model, oracle)


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2"])
@either_loss
@pytest.mark.slow_if(lambda name, return_logits: (name == FAMILIES[0]) != return_logits)
def test_trainer_accumulates_packed_batches(name, return_logits, tmp_path):
    (model, oracle), documents = both(name, return_logits), [tokens(length) for length in (9, 2, 3, 4)]
    rows = [{"input_ids": document.tolist()} for document in documents]
    arguments = one_plain_step(
        tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, per_device_eval_batch_size=4
    )
    trainer = Trainer(model, arguments, DataCollatorWithFlattening(), rows)
    loss = separate_loss(oracle, documents)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss.item(), rel=LOSS)
    assert_trainer_follows(trainer, oracle, loss)


def assert_trainer_follows(trainer, oracle, loss):
    before = flat(trainer.model.parameters())
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=LOSS)
    loss.backward()
    gradient = flat(torch.zeros_like(x) if x.grad is None else x.grad for x in oracle.model.parameters())
    assert_same(before - flat(trainer.model.parameters()), gradient, "step")


def flat(tensors):
    return torch.cat([x.detach().flatten() for x in tensors])
