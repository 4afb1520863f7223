"""The public ops. They check their arguments, and say what each query sees with a `SparsePattern`."""
