class CannotSharePrefixes(ValueError):
    """A model or an option for which sharing prefixes would change the result, or is not implemented."""


def refusal(model: object, obstacle: str) -> CannotSharePrefixes:
    return CannotSharePrefixes(f"cannot share prefixes in {type(model).__name__}: {obstacle}")
