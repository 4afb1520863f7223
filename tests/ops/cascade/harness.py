"""Cascades described by their group sizes, and attention over their concatenated keys."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from fla_layers.ops import KVLevel, cascade_attention
from tests.helpers import DEVICE
from tests.ops.attention.harness import assert_matches, differentiate, draw, table
from tests.oracles import keep_last, softmax_attention, visible_in_groups


@dataclass
class Layout:
    """One level. With `page_size` its keys lie in shuffled pages; each group has `spare` unused keys."""

    queries: list
    keys: list
    causal: bool = False
    page_size: int | None = None
    spare: int = 0

    def __post_init__(self):
        stored = [count + self.spare for count in self.keys]
        self.tables = {
            "cu_seqlens_q": table([0, *accumulate(self.queries)]),
            "cu_seqlens_k": table([0, *accumulate(stored)]),
        }
        if self.spare:
            self.tables["used_keys"] = table(self.keys)
        if self.page_size is None:
            self.storage = (sum(stored),)
            slots = [range(start, end) for start, end in pairwise([0, *accumulate(stored)])]
        else:
            size, counts = self.page_size, [-(-count // self.page_size) for count in stored]
            self.storage = (sum(counts) + 1, size)
            pages = [part.tolist() for part in torch.randperm(sum(counts) + 1)[1:].split(counts)]
            self.tables["page_table"] = table([row + [-1] * (max(counts) - len(row)) for row in pages])
            slots = [[page * size + offset for page in row for offset in range(size)] for row in pages]
        used = [slot for row, count in zip(slots, self.keys, strict=True) for slot in row[:count]]
        self.slots = table(used, torch.int64)

    def store(self, heads, size, dtype):
        """Random keys or values, with NaN wherever no key is."""
        x = torch.full((*self.storage, heads, size), torch.nan, dtype=dtype, device=DEVICE)
        x.flatten(0, -3)[self.slots] = draw(len(self.slots), heads, size, dtype=dtype)
        return x


class Cascade:
    def __init__(
        self,
        layouts,
        heads=4,
        kv_heads=2,
        size=24,
        dtype=torch.float32,
        window=None,
        value_size=None,
        sink=False,
        softcap=None,
    ):
        self.layouts, self.window, self.dtype, self.softcap = layouts, window, dtype, softcap
        self.tensors = {"q": draw(sum(layouts[0].queries), heads, size, dtype=dtype)}
        for index, layout in enumerate(layouts):
            self.tensors[f"k{index}"] = layout.store(kv_heads, size, dtype)
            self.tensors[f"v{index}"] = layout.store(kv_heads, value_size or size, dtype)
        if sink:
            self.tensors["sink"] = 2 + draw(heads, dtype=torch.promote_types(dtype, torch.float32))

    def call(self, op=cascade_attention, backend="auto", **tensors):
        levels = [
            KVLevel(tensors[f"k{index}"], tensors[f"v{index}"], causal=layout.causal, **layout.tables)
            for index, layout in enumerate(self.layouts)
        ]
        return op(
            tensors["q"], levels, window=self.window, sink=tensors.get("sink"), softcap=self.softcap, backend=backend
        )

    def solve(self, op=cascade_attention, backend="auto"):
        return differentiate(lambda **tensors: self.call(op, backend, **tensors), self.tensors)

    def truth(self):
        visible = [
            visible_in_groups([0, *accumulate(layout.queries)], [0, *accumulate(layout.keys)], layout.causal)
            for layout in self.layouts
        ]

        def oracle(q, sink=None, **tensors):
            k, v = (
                torch.cat([tensors[f"{name}{i}"].flatten(0, -3)[layout.slots] for i, layout in enumerate(self.layouts)])
                for name in "kv"
            )
            return softmax_attention(q, k, v, keep_last(torch.cat(visible, 1), self.window), None, sink, self.softcap)

        return differentiate(oracle, self.tensors, wide=True)

    def check(self, backend):
        assert_matches(self.solve(backend=backend), self.truth(), self.dtype)


def random_layouts(generator, count):
    """Ragged groups, some without queries or keys. The last group of the last level has both."""
    tokens, layouts = generator.choice([2, 7, 20, 45]), []
    for index in range(count):
        cuts = sorted(generator.randrange(tokens) for _ in range(generator.randint(0, 1 + index)))
        queries = [end - start for start, end in pairwise([0, *cuts, tokens])]
        keys = [generator.choice([0, 0, 1, 9, 33, 80]) for _ in queries]
        keys[-1] += 3 * (index == count - 1)
        causal = generator.random() < (0.7 if index == count - 1 else 0.2)
        layouts.append(
            Layout(queries, keys, causal, generator.choice([None, None, 5, 16]), generator.choice([0, 0, 6]))
        )
    return layouts
