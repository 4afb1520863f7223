import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from tests.helpers import assert_close
from tests.models.support import EXACT, HYBRID, VOCAB_SIZE, make_model, make_tokens, run_python

MIXERS = ["gla", {"type": "cascade", "window": 4, "rotary_dim": 8, "qkv_bias": True}]
LOAD_WITHOUT_IMPORT = """
import sys
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from transformers import AutoModelForTokenClassification

assert AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False).encode("A") == [65]
assert "fla_layers" not in sys.modules
tagger = AutoModelForTokenClassification.from_pretrained(sys.argv[1], trust_remote_code=True, num_labels=3)
assert tagger(torch.arange(9)[None]).logits.shape == (1, 9, 3)
classifier = AutoModelForSequenceClassification.from_pretrained(sys.argv[1], trust_remote_code=True, num_labels=3)
assert classifier(torch.arange(9)[None]).logits.shape == (1, 3)
for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    # Weights mapped from a file are aligned differently, which changes the last bit of a CPU matmul.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    with torch.no_grad():
        logits = model(torch.arange(9)[None]).logits
    tied = model.lm_head.weight is model.model.embeddings.weight
    torch.save((model.state_dict(), logits, tied), f"{folder}.pt")
    model.save_pretrained(f"{folder}-again")
"""


@torch.no_grad()
def test_a_fresh_process_loads_identical_models_without_an_import(tmp_path):
    models = {}
    for tied in (False, True):
        for constant in (False, True):
            model = make_model(torch.float32, tie_word_embeddings=tied, conv_bias=True, mixers=MIXERS).cpu()
            # Initialisation gives neither value, so a weight that loading overwrites shows.
            for parameter in model.parameters():
                parameter.fill_(0.5) if constant else parameter.uniform_(-0.3, 0.3)
            models[tmp_path / f"model{len(models)}"] = model
    for folder, model in models.items():
        model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)

    threads = str(torch.get_num_threads())
    run_python(LOAD_WITHOUT_IMPORT, *models, HF_MODULES_CACHE=str(tmp_path / "modules"), OMP_NUM_THREADS=threads)

    for folder, model in models.items():
        weights, logits, tied = torch.load(f"{folder}.pt")
        torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=0)
        assert torch.equal(logits, model(torch.arange(9)[None]).logits)
        assert tied == model.config.tie_word_embeddings
        saved_again = folder.with_name(f"{folder.name}-again")
        assert [path.name for path in saved_again.glob("*.py")] == ["modeling_fla_layers.py"]
        assert (saved_again / "config.json").read_text() == (folder / "config.json").read_text()


def test_the_backend_is_chosen_when_loading(tmp_path):
    make_model(torch.float32, backend="triton").save_pretrained(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[0].attn.backend == "auto"
    assert AutoModelForCausalLM.from_pretrained(tmp_path, backend="torch").model.layers[0].attn.backend == "torch"


def test_the_decoder_loads_from_a_language_model(tmp_path):
    model, tokens = make_model(), make_tokens(1, 6)
    model.save_pretrained(tmp_path)
    decoder = AutoModel.from_pretrained(tmp_path).to(model.device)
    assert_close(decoder(tokens).last_hidden_state, model.model(tokens).last_hidden_state, EXACT)


def test_initialising_a_missing_weight_spares_the_loaded_ones(tmp_path):
    model, missing = make_model(torch.float32, conv_bias=True).cpu(), "model.layers.0.attn.q_conv1d.bias"
    weights = {name: weight for name, weight in model.state_dict().items() if name != missing}
    model.save_pretrained(tmp_path, state_dict=dict(weights))
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert 0 < loaded.pop(missing).abs().max() <= 0.5
    torch.testing.assert_close(loaded, weights, rtol=0, atol=0)


@pytest.mark.parametrize("size", [VOCAB_SIZE + 7, VOCAB_SIZE - 7])
@pytest.mark.parametrize("tied", [False, True])
def test_resized_embeddings_keep_the_old_tokens_train_and_reload(tied, size, tmp_path):
    model, tokens = make_model(mixers=HYBRID, tie_word_embeddings=tied), make_tokens(2, 6) % 40
    before, kept = model(tokens).logits.detach(), min(size, VOCAB_SIZE)
    model.resize_token_embeddings(size)
    assert_close(model(tokens).logits[..., :kept], before[..., :kept], EXACT)

    tokens[:, 3] = size - 1
    output = model(tokens, labels=tokens)
    output.loss.backward()
    assert output.logits.shape[-1] == model.config.vocab_size == size
    assert model.get_input_embeddings().weight.grad[-1].any()
    model.save_pretrained(tmp_path)
    for version in (model, AutoModelForCausalLM.from_pretrained(tmp_path).to(model.device)):
        assert (version.lm_head.weight is version.model.embeddings.weight) == tied
        assert_close(version(tokens).logits, output.logits, EXACT)
