"""How large each error may be: within its limit, or else no more than rounding explains.

Healthy rounding adds noise, which can be larger than a fault's error but points nowhere. A fault is
systematic. So an error over its limit is excused if a control's is about as large, and it has no
bias beyond what such noise brings with it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from halfproof.record.limits import TrainingLimits
from halfproof.training.errors import (
    COARSE_UPDATE,
    WHOLE_GRADIENT,
    WHOLE_UPDATE,
    Error,
    RunErrors,
    Subject,
)

_MARGIN = 3  # times a control's error, which is one draw of the noise
_STANDARD_ERRORS = 4
_MILDEST_BIAS = 0.2  # of a known fault, which the check must be able to see


@dataclass(frozen=True)
class JudgedError:
    subject: Subject
    error: Error
    limit: float
    control_size: float = 0.0
    control_bias: float = 0.0

    @property
    def explained_size(self) -> float:
        return _MARGIN * self.control_size

    def explained_bias(self, noise: float) -> float:
        """The bias that this much noise brings with it, in two ways.

        It turns the update, which leaves less of it along FP32's, as it does in the control. And
        some of it lies along FP32's update by chance.
        """
        turning = min(_MARGIN * self.control_bias, noise)
        if self.subject.tensor and self.subject != COARSE_UPDATE:
            # A few elements leave little room for noise at right angles, and a scalar leaves none.
            noise = max(noise, self.control_size)
        return turning + _STANDARD_ERRORS * noise / math.sqrt(self.error.elements)

    @property
    def is_biased(self) -> bool:
        return self.error.bias > max(self.limit, self.explained_bias(self.error.noise))

    @property
    def is_over(self) -> bool:
        return self.is_biased or self.error.size > max(self.limit, self.explained_size)


@dataclass(frozen=True)
class JudgedErrors:
    errors: RunErrors
    by_subject: dict[Subject, JudgedError]

    @property
    def over(self) -> list[JudgedError]:
        """The errors that nothing excuses, the largest first."""
        over = [each for each in self.by_subject.values() if each.is_over]
        return sorted(over, key=lambda each: -each.error.size)

    @property
    def metrics(self) -> list[JudgedError]:
        """The three that a row reports."""
        updates = [
            each
            for subject, each in self.by_subject.items()
            if subject.tensor and subject.part == "update"
        ]
        worst = max(updates, key=lambda each: each.error.size)
        return [self.by_subject[WHOLE_UPDATE], worst, self.by_subject[WHOLE_GRADIENT]]

    def too_noisy(self) -> JudgedError | None:
        """An error of the whole model for which rounding would excuse a known fault too."""
        for subject in (WHOLE_GRADIENT, WHOLE_UPDATE):
            each = self.by_subject[subject]
            hides_bias = each.explained_bias(each.control_size) > max(_MILDEST_BIAS, each.limit)
            # Stochastic rounding may be louder than the update, but only adds to it.
            may_be_loud = subject == WHOLE_UPDATE and self.errors.has_16_bit_weights
            if hides_bias or (each.explained_size > 1 and not may_be_loud):
                return each
        return None


def judge_errors(
    errors: RunErrors, limits: TrainingLimits, controls: Sequence[RunErrors] = ()
) -> JudgedErrors:
    """With no `controls`, only the limits apply."""
    for control in controls:  # in which a true gradient, however faint, hardly changes
        noise = control.noise(TrainingLimits.max_tensor_error)
        errors = errors.without([*control.left_out, *noise])
    controls = [control.without(errors.left_out) for control in controls]
    # A small tensor's control may be quiet by luck, so it is given at least the whole model's.
    least = {
        whole.part: max((control.of(whole).size for control in controls), default=0.0)
        for whole in (WHOLE_UPDATE, WHOLE_GRADIENT)
    }

    by_subject = {}
    for subject in errors.subjects():
        limit = getattr(limits, f"max_{subject.metric}")
        size = bias = 0.0
        # Whoever tightens a limit asks for a close run, whatever the reason that it is not.
        if controls and limit >= getattr(TrainingLimits, f"max_{subject.metric}"):
            rounding = [control.of(subject) for control in controls]
            size = max(least[subject.part], *(each.size for each in rounding))
            bias = max(each.bias for each in rounding)
        if subject.tensor and subject.part == "first gradient" and size > 1:
            continue  # it starts with no true gradient, as a norm before a depthwise layer does
        by_subject[subject] = JudgedError(subject, errors.of(subject), limit, size, bias)
    return JudgedErrors(errors, by_subject)
