"""`patch`: runs a model of transformers on this package's ops."""
