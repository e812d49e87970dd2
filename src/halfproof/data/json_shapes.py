"""Checks nested JSON against the models that describe it, and says where it departs from them.

Import it only where something is read, since pydantic is slow to load.
"""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from halfproof.errors import UsageError
from halfproof.record.schema import first_fault


class Shape(BaseModel):
    """Describes a JSON object. Keys that it does not name are passed over."""

    # An id, or an answer such as 1990, is as often saved as a number.
    model_config = ConfigDict(
        coerce_numbers_to_str=True, str_strip_whitespace=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _with_usual_keys(cls, value: Any) -> Any:
        """Otherwise "Answers" would be passed over, and its file taken to have none."""
        if not isinstance(value, dict):
            raise ValueError("it should be an object")
        return {key.strip().casefold(): each for key, each in value.items()} | value

    @classmethod
    def read(cls, value: Any, place: str) -> Self:
        """Checks what `json.loads` gave. `place` is its file, or its file and line."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise UsageError(f"{place}: {first_fault(error)}.") from None
