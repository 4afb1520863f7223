"""A mixer of your own: HGRN2 (Qin et al., 2024, arXiv:2404.07904), whose keys are one minus its forget gate."""

import tempfile

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from fla_layers import FLAConfig, GatedRMSNorm, RecurrentMixer, ShortConvolution, register_mixer
from fla_layers.ops import chunk_gla


class HGRN2(RecurrentMixer):
    convolutions = ("v_conv1d",)  # filters the first input
    context_parallel = True

    def __init__(self, hidden_size: int, num_heads: int = 4, forget_bias: float = 2.0) -> None:
        super().__init__(hidden_size)
        self.num_heads = num_heads
        self.in_proj = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        self.forget_bias = nn.Parameter(torch.full((hidden_size,), forget_bias))
        self.v_conv1d = ShortConvolution(hidden_size)
        self.g_norm = GatedRMSNorm(hidden_size // num_heads)
        self.o_proj = nn.Linear(hidden_size, hidden_size, bias=False)

    def project(self, x: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        v, q, forget, gate = self.in_proj(x).chunk(4, -1)
        return (v, q, (forget + self.forget_bias).to(q.dtype)), gate

    def recur(self, inputs: tuple[Tensor, ...], state: Tensor | None, cu_seqlens: Tensor | None = None) -> tuple:
        v, q, forget = (x.unflatten(-1, (self.num_heads, -1)) for x in inputs)
        k, decay = torch.sigmoid(-forget), nn.functional.logsigmoid(forget)
        return chunk_gla(q, k, v, decay, None, state, True, cu_seqlens=cu_seqlens, backend=self.backend)


register_mixer("hgrn2", HGRN2)

if __name__ == "__main__":
    torch.manual_seed(0)
    mixers: list = [{"type": "hgrn2", "forget_bias": 1.0}, "cascade"]
    model = AutoModelForCausalLM.from_config(
        FLAConfig(vocab_size=128, hidden_size=32, num_hidden_layers=2, mixers=mixers)
    )
    text, optimizer = torch.tensor([list(b"a mixer of your own")]), torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(40):
        model(text, labels=text).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        output = AutoModelForCausalLM.from_pretrained(folder).generate(text[:, :3], max_new_tokens=16)
    print(bytes(output[0].tolist()).decode())
