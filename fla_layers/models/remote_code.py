"""Lets a saved folder load with `trust_remote_code=True` in a program that has not imported this package."""

import os
from pathlib import Path

_STUB_MODULE = "modeling_fla_layers"
_CLASSES = {
    "AutoConfig": "FLAConfig",
    "AutoModel": "FLAModel",
    "AutoModelForCausalLM": "FLAForCausalLM",
    "AutoModelForSequenceClassification": "FLAForSequenceClassification",
    "AutoModelForTokenClassification": "FLAForTokenClassification",
}
AUTO_MAP = {auto_class: f"{_STUB_MODULE}.{name}" for auto_class, name in _CLASSES.items()}


def write_stub(folder: str | os.PathLike) -> None:
    source = f"from fla_layers.models import {', '.join(_CLASSES.values())}\n"
    Path(folder, f"{_STUB_MODULE}.py").write_text(source, encoding="utf-8")


class InstalledCode:
    """For the classes that the stub names. Marked as remote code, each save would copy their source files."""

    @classmethod
    def register_for_auto_class(cls, *args: object, **kwargs: object) -> None:
        # A user's subclass does live outside the package.
        if not cls.__module__.startswith("fla_layers."):
            super().register_for_auto_class(*args, **kwargs)  # type: ignore[misc]
