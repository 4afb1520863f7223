import json


def saved_results(folder):
    return json.loads((folder / "run.json").read_text())["gla-cpu"]["results"]


def op_result(case, ms, peer_ms, source="replayed"):
    ours, peer = ({"name": "fla", "ms": time, "eager_ms": 2 + time, "peak_mib": 1} for time in (ms, peer_ms))
    figures = {"ours": ours, "peer": peer, "beside": {"flash attention": peer}, "floor_ms": 0.5}
    return {"case": case, "work": "forward", "tuning": {source: "old card"}, **figures}
