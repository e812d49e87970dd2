"""Results files with only the keys that the schema requires, and whatever a test adds."""

import json

MACHINE = {"cpu": "Bench CPU", "cores": 2, "native": ["bf16"], "versions": {"torch": "2.13.0"}}
NER = {"case": "ner", "precision": "bf16", "backend": "onednn", "device": "cpu", "verdict": "pass"}


def scored(f1=0.89, **more):
    drop = 0.89 - f1
    score = {"fp32": 0.89, "value": f1, "drop": drop, "lower": drop - 0.002, "upper": drop + 0.002}
    return {"kind": "accuracy", **NER, "metrics": {"f1": score | {"limit": 0.01}}, **more}


def timed(ratio=1.6, reach=0.03, **more):
    speedup = {"value": ratio, "lower": ratio * (1 - reach), "upper": ratio * (1 + reach)}
    rates = {"native_fp32": 500, "fp32": 1000, "value": 1000 * ratio}
    return {"kind": "speed", **NER, "threads": 1, "speedup": speedup, "throughput": rates, **more}


def brought(row, precision="int8", computed=0.0, stored=1.0, skipped=()):
    """As a user's candidate. With no share computed, it is one that the audit cannot see."""
    work = {} if computed is None else {"fp32": 1000}
    shares = {"low_precision_share": computed, "stored_share": stored}
    how = {"precision": precision, "mode": "candidate", "backend": "my export"}
    return row | how | shares | {"audit": {"multiply_adds": work, "skipped_layers": list(skipped)}}


def gemm(gflops=180, peak=200, **more):
    rates = {"gflops": gflops, "peak_gflops": peak, "efficiency": gflops / peak}
    samples = [share / gflops for share in (0.95, 1, 1.05)]
    return {"kind": "op", "op": "gemm", **NER, "mode": "speed", **rates, "samples": samples, **more}


def failing(row, cause, verdict="fail"):
    return row | {"verdict": verdict, "cause": cause, "reason": f"it is {cause}."}


def save(path, rows, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {"schema": 1, "machine": MACHINE, "complete": True, "results": rows, **more}
    path.write_text(json.dumps(document))
    return str(path)
