"""The parts of the line that says how a backend runs a model."""

import torch

from halfproof.hardware.precision import Precision
from halfproof.lowering.plan import Plan
from halfproof.text import literal

_CASTS = {torch.bfloat16: "model.bfloat16()", torch.float16: "model.half()"}
_TF32_ON = "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True"


def lowered(precision: Precision, mode: str, device: str, wrapper: str = "{}") -> str:
    """`wrapper` is what is made of the model after that, with {} in the model's place."""
    dtype = precision.dtype
    if precision.name == "tf32":
        return f"{_TF32_ON}; {_wrapped(wrapper, 'model')}(...)"
    if dtype == torch.float32:
        model = _wrapped(wrapper, "model")
        line = "model(...)" if model == "model" else model
        return line if precision.name == "fp32" else f"{line}  # with {precision.name}'s switches"
    if mode == "autocast":
        return under_autocast(_wrapped(wrapper, "model"), dtype, device)
    if mode == "pretrained":
        return _wrapped(wrapper, f"type(model).from_pretrained(..., dtype={dtype})")
    return _wrapped(wrapper, _CASTS.get(dtype, f"model.to({dtype})"))


def under_autocast(model: str, dtype: torch.dtype, device: str) -> str:
    return f"with torch.autocast({literal(device)}, {dtype}): {model}(...)"


def written(plan: Plan) -> str:
    lists = {"keep_fp32": plan.keep_fp32, "fp32_output": plan.fp32_output}
    keywords = [
        f"{key}=[{', '.join(map(literal, names))}]" for key, names in lists.items() if names
    ]
    return f"hp.Plan({', '.join([literal(plan.precision), literal(plan.mode), *keywords])})"


def _wrapped(wrapper: str, model: str) -> str:
    return wrapper.replace("{}", model)
