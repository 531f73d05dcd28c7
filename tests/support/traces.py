"""Small traces whose figures can be worked out on paper."""

import gzip
import json


def event(cat, name, ts, dur, tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "ts": ts, "dur": dur, "tid": tid, "args": args}


def gpu_step():
    """100 µs. The GPU lags the host, and the backward pass launches from a thread of its own."""
    work = [
        (event("gpu_memcpy", "HtoD", 0, 5), 0, 1),
        (event("kernel", "gemm", 10, 30), 11, 1),
        (event("kernel", "gemm", 50, 30), 21, 2),
        (event("kernel", "relu", 55, 5), 22, 2),
        (event("kernel", "ncclDevKernel_AllReduce", 75, 25), 51, 1),
    ]
    events = [
        event("user_annotation", "ProfilerStep#1", 0, 60),
        event("user_annotation", "data_movement", 0, 10),
        event("user_annotation", "forward", 10, 10),
        event("user_annotation", "backward", 20, 40),
        event("user_annotation", "sync_grads", 50, 10),
        event("gpu_user_annotation", "forward", 0, 100, tid=7),
    ]
    for number, (done, launched_at, tid) in enumerate(work):
        events.append(event("cuda_runtime", "launch", launched_at, 1, tid, correlation=number))
        events.append(done | {"args": {"correlation": number}})
    return events


def write_trace(path, events, **header):
    content = json.dumps(header | {"traceEvents": events}).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def strict_json(path):
    def refuse(constant):
        raise ValueError(f"{path} holds {constant}, which is not JSON")

    return json.loads(gzip.decompress(path.read_bytes()).decode(), parse_constant=refuse)


def annotations(trace):
    return [e["name"] for e in trace["traceEvents"] if e.get("cat") == "user_annotation"]
