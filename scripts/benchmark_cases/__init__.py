"""To benchmark another op, add a file of cases and list it here."""

from scripts.benchmark_cases import attention, cascade, fused, gla, merge, scans, sparse
from scripts.benchmark_cases.case import Suite

SUITES = {
    "gla": Suite("cuda", "fla", gla.CHUNK_CASES),
    "gla-ragged": Suite("cuda", "fla", gla.RAGGED_CASES),
    "gla-variants": Suite("cuda", "fla", gla.VARIANT_CASES),
    "gla-length": Suite("cuda", "fla", gla.LENGTH_CASES),
    "gla-decode": Suite("cuda", "fla", gla.DECODE_CASES),
    "fused": Suite("cuda", None, [case._replace(family="fused") for case in fused.CASES]),
    "scans": Suite("cuda", "fla", scans.CASES),
    "scans-small": Suite("cuda", None, scans.SMALL_CASES),
    "merge": Suite("cuda", "flashinfer", merge.CASES),
    "cascade": Suite("cuda", "flashinfer", cascade.CASES),
    "attention": Suite("cuda", None, attention.CASES),
    "neighborhood": Suite("cuda", None, sparse.NEIGHBORHOOD_CASES),
    "gla-cpu": Suite("cpu", None, gla.CPU_CASES),
}
