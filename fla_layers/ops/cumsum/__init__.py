from fla_layers.ops.cumsum.api import chunk_global_cumsum, chunk_local_cumsum, cumsum, normed_cumsum
