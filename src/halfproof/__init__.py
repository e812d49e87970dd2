"""Evidence that a PyTorch model may ship in BF16 or FP16, and whether that is worth it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from halfproof.candidates.candidate import Candidate as Candidate
    from halfproof.candidates.export.onnx import onnx_candidate as onnx_candidate
    from halfproof.candidates.export.openvino import openvino_candidate as openvino_candidate
    from halfproof.casting.loader import cast_as_pretrained as cast_as_pretrained
    from halfproof.casting.plan import Plan as Plan
    from halfproof.check.gate import check_accuracy as check_accuracy
    from halfproof.check.gate import check_speed as check_speed
    from halfproof.cli.one_case import load_case as load_case
    from halfproof.diagnosis.diagnose import diagnose as diagnose
    from halfproof.diagnosis.findings import Diagnosis as Diagnosis
    from halfproof.engine.crf import CRF as CRF
    from halfproof.engine.gelu import gelu as gelu
    from halfproof.engine.optimize import optimize as optimize
    from halfproof.errors import UsageError as UsageError
    from halfproof.hardware.precision import Precision as Precision
    from halfproof.hub.case import hub_case as hub_case
    from halfproof.operators.activation import Activation as Activation
    from halfproof.operators.activation import Finding as Finding
    from halfproof.operators.capture import capture_ops as capture_ops
    from halfproof.operators.check import check_op as check_op
    from halfproof.operators.files.read import read_ops as read_ops
    from halfproof.operators.kernel.kernel import Kernel as Kernel
    from halfproof.operators.stock_activations import ACTIVATIONS as ACTIVATIONS
    from halfproof.plugin.matrix import parametrize as parametrize
    from halfproof.plugin.trial import Trial as Trial
    from halfproof.recommendation.recommend import recommend as recommend
    from halfproof.recommendation.saving.candidate import saved_candidate as saved_candidate
    from halfproof.record.limits import Relative as Relative
    from halfproof.record.recommendation import Recommendation as Recommendation
    from halfproof.record.rows import AccuracyResult as AccuracyResult
    from halfproof.record.rows import OpResult as OpResult
    from halfproof.record.rows import SpeedResult as SpeedResult
    from halfproof.record.rows import TrainingResult as TrainingResult
    from halfproof.stats.metric import Metric as Metric
    from halfproof.tasks.base import Task as Task
    from halfproof.tasks.case import Case as Case
    from halfproof.tasks.classification import Classification as Classification
    from halfproof.tasks.detection.task import Detection as Detection
    from halfproof.tasks.generation.task import Generation as Generation
    from halfproof.tasks.language_model.task import LanguageModel as LanguageModel
    from halfproof.tasks.matching.task import Matching as Matching
    from halfproof.tasks.outputs.task import Outputs as Outputs
    from halfproof.tasks.question_answering import QuestionAnswering as QuestionAnswering
    from halfproof.tasks.regression.task import Regression as Regression
    from halfproof.tasks.search.ranking import Ranking as Ranking
    from halfproof.tasks.search.retrieval import Retrieval as Retrieval
    from halfproof.tasks.tagging import Tagging as Tagging
    from halfproof.tasks.transcription.task import Transcription as Transcription
    from halfproof.training.gate import check_training as check_training
    from halfproof.training.loop import Training as Training

# Names load on first use: every pytest run imports this package, and torch takes seconds.
_HOMES = {
    "ACTIVATIONS": "operators.stock_activations",
    "AccuracyResult": "record.rows",
    "Activation": "operators.activation",
    "Candidate": "candidates.candidate",
    "Precision": "hardware.precision",
    "CRF": "engine.crf",
    "Case": "tasks.case",
    "Classification": "tasks.classification",
    "Detection": "tasks.detection.task",
    "Diagnosis": "diagnosis.findings",
    "Finding": "operators.activation",
    "Generation": "tasks.generation.task",
    "Kernel": "operators.kernel.kernel",
    "LanguageModel": "tasks.language_model.task",
    "Matching": "tasks.matching.task",
    "Metric": "stats.metric",
    "OpResult": "record.rows",
    "Outputs": "tasks.outputs.task",
    "cast_as_pretrained": "casting.loader",
    "Plan": "casting.plan",
    "QuestionAnswering": "tasks.question_answering",
    "Ranking": "tasks.search.ranking",
    "Recommendation": "record.recommendation",
    "Regression": "tasks.regression.task",
    "Relative": "record.limits",
    "Retrieval": "tasks.search.retrieval",
    "SpeedResult": "record.rows",
    "Tagging": "tasks.tagging",
    "Task": "tasks.base",
    "Training": "training.loop",
    "TrainingResult": "record.rows",
    "Transcription": "tasks.transcription.task",
    "Trial": "plugin.trial",
    "UsageError": "errors",
    "capture_ops": "operators.capture",
    "check_accuracy": "check.gate",
    "check_op": "operators.check",
    "check_speed": "check.gate",
    "check_training": "training.gate",
    "diagnose": "diagnosis.diagnose",
    "gelu": "engine.gelu",
    "hub_case": "hub.case",
    "load_case": "cli.one_case",
    "onnx_candidate": "candidates.export.onnx",
    "openvino_candidate": "candidates.export.openvino",
    "optimize": "engine.optimize",
    "parametrize": "plugin.matrix",
    "read_ops": "operators.files.read",
    "recommend": "recommendation.recommend",
    "saved_candidate": "recommendation.saving.candidate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'halfproof' has no attribute {name!r}")
    return getattr(import_module(f"halfproof.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
