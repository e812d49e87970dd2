"""Evidence that a PyTorch model may ship in BF16 or FP16, and whether that is worth it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from halfproof.backends.onednn import optimize as optimize
    from halfproof.backends.plan import Plan as Plan
    from halfproof.case import Case as Case
    from halfproof.checks.accuracy import check_accuracy as check_accuracy
    from halfproof.checks.speed import check_speed as check_speed
    from halfproof.crf import CRF as CRF
    from halfproof.diagnosis.diagnose import diagnose as diagnose
    from halfproof.diagnosis.findings import Diagnosis as Diagnosis
    from halfproof.errors import UsageError as UsageError
    from halfproof.hub.case import hub_case as hub_case
    from halfproof.judge.limits import Relative as Relative
    from halfproof.kernels.gelu import gelu as gelu
    from halfproof.ops.activation import Activation as Activation
    from halfproof.ops.activation import Finding as Finding
    from halfproof.ops.capture import capture_ops as capture_ops
    from halfproof.ops.check import check_op as check_op
    from halfproof.ops.files.read import read_ops as read_ops
    from halfproof.ops.result import OpResult as OpResult
    from halfproof.ops.stock_activations import ACTIVATIONS as ACTIVATIONS
    from halfproof.results import AccuracyResult as AccuracyResult
    from halfproof.results import SpeedResult as SpeedResult
    from halfproof.tasks.classification import Classification as Classification
    from halfproof.tasks.language_model import LanguageModel as LanguageModel
    from halfproof.tasks.matching import Matching as Matching
    from halfproof.tasks.outputs import Outputs as Outputs
    from halfproof.tasks.tagging import Tagging as Tagging
    from halfproof.testing.matrix import parametrize as parametrize
    from halfproof.testing.trial import Trial as Trial

# Names load on first use: every pytest run imports this package, and torch takes seconds.
_HOMES = {
    "ACTIVATIONS": "ops.stock_activations",
    "AccuracyResult": "results",
    "Activation": "ops.activation",
    "CRF": "crf",
    "Case": "case",
    "Classification": "tasks.classification",
    "Diagnosis": "diagnosis.findings",
    "Finding": "ops.activation",
    "LanguageModel": "tasks.language_model",
    "Matching": "tasks.matching",
    "OpResult": "ops.result",
    "Outputs": "tasks.outputs",
    "Plan": "backends.plan",
    "Relative": "judge.limits",
    "SpeedResult": "results",
    "Tagging": "tasks.tagging",
    "Trial": "testing.trial",
    "UsageError": "errors",
    "capture_ops": "ops.capture",
    "check_accuracy": "checks.accuracy",
    "check_op": "ops.check",
    "check_speed": "checks.speed",
    "diagnose": "diagnosis.diagnose",
    "gelu": "kernels.gelu",
    "hub_case": "hub.case",
    "optimize": "backends.onednn",
    "parametrize": "testing.matrix",
    "read_ops": "ops.files.read",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'halfproof' has no attribute {name!r}")
    return getattr(import_module(f"halfproof.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
