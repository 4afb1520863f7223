import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fla_layers.cli.main import main
from tests.helpers import DEVICE
from tests.models.shared_prefix.support import assert_same_as_generate, assert_same_as_plain_batch

pytestmark = pytest.mark.hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT = (
    "The lighthouse on Skarra was built in 1871 from grey granite. Its first keeper was Mairi Dunn, who lived there "
    "with two goats and a dog called Bran. The lamp burned whale oil until 1902, and could be seen from eighteen miles."
)
QUESTIONS = ["When was the lighthouse built?", "What was the dog called?", "What was the lamp's fuel?"]


@pytest.mark.slow  # test_generate.py compares small models, and the next test runs this one
def test_greedy_answers_equal_those_of_generate():
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)
    chats = [[{"role": "user", "content": f"{DOCUMENT}\n\n{question}"}] for question in QUESTIONS]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    input_ids, mask = batch["input_ids"].to(DEVICE), batch["attention_mask"].to(DEVICE)
    output, _ = assert_same_as_generate(model, input_ids, mask, max_new_tokens=16, do_sample=False)
    assert "1871" in tokenizer.decode(output.sequences[0, input_ids.shape[1] :])


def test_the_command_takes_its_hub_id(tmp_path, capsys):
    file = tmp_path / "document.txt"
    file.write_text(f"{DOCUMENT}\n\n")
    prompts = ["--prompt", "The lighthouse was built in", "--prompt", "The first keeper was Mairi"]
    assert main(["generate", "--model", NAME, "--prefix-file", str(file), *prompts, "--max-new-tokens", "5"]) == 0
    year, name = capsys.readouterr().out.splitlines()
    assert year == " 1871" and name.startswith(" Dunn")


@pytest.mark.slow
def test_logprobs_and_gradients_equal_those_of_the_plain_batch():
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="right")
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE).train()
    chats = [
        [{"role": "user", "content": f"{DOCUMENT}\n\n{question}"}, {"role": "assistant", "content": answer}]
        for question in QUESTIONS[:2]
        for answer in ("It was built in 1871.", "It was called Bran, and lived with two goats.")
    ]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt").to(DEVICE)
    assert_same_as_plain_batch(model, batch["input_ids"], batch["attention_mask"], chunk_size=64)
