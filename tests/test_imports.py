import pytest

import fla_layers
from tests.models.support import run_python

BUILD_WITH_AUTO_CLASSES = """
config = transformers.AutoConfig.for_model("fla_layers", vocab_size=8, hidden_size=16, num_hidden_layers=1)
assert type(transformers.AutoModel.from_config(config)).__name__ == "FLAModel"
assert type(transformers.AutoModelForCausalLM.from_config(config)).__name__ == "FLAForCausalLM"
"""

LAYERS_THEN_TRANSFORMERS = """
import importlib.util, sys
import torch
import fla_layers
from fla_layers.ops import chunk_gla

fla_layers.GatedLinearAttention(hidden_size=16, use_short_conv=True)(torch.randn(1, 5, 16)).sum().backward()
assert importlib.util.find_spec("transformers").origin.endswith("__init__.py")
assert "transformers" not in sys.modules

import transformers
assert not any(type(finder).__module__.startswith("fla_layers") for finder in sys.meta_path)
"""


@pytest.mark.parametrize(
    "imports",
    [
        LAYERS_THEN_TRANSFORMERS,
        "import transformers, fla_layers",
        # The order of the commands, one of which loads a model by an Auto class in test_wheel.py.
        pytest.param("from fla_layers import FLAConfig; import transformers", marks=pytest.mark.slow),
    ],
    ids=["layers alone, then transformers", "transformers first", "models first"],
)
def test_auto_classes_know_the_models_in_any_import_order(imports):
    run_python(imports + BUILD_WITH_AUTO_CLASSES)


def test_an_unusable_transformers_still_imports(tmp_path):
    (tmp_path / "transformers.py").write_text("VERSION = 1\n")
    source = """
import sys, warnings
sys.path.insert(0, sys.argv[1])
import fla_layers
with warnings.catch_warnings(record=True) as caught:
    import transformers
assert transformers.VERSION == 1
assert "fla_layers.models does not load" in str(caught[0].message)
"""
    run_python(source, tmp_path)


def test_public_names():
    assert [getattr(fla_layers, name).__name__ for name in fla_layers.__all__] == fla_layers.__all__
    assert set(fla_layers.__all__) <= set(dir(fla_layers))
    with pytest.raises(AttributeError, match="'GLA'"):
        _ = fla_layers.GLA
