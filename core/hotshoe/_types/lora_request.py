"""How a call names a LoRA adapter."""

import os
import reprlib
from dataclasses import dataclass

from hotshoe._types.errors import InvalidRequestError
from hotshoe._util.validation import is_integer


@dataclass(frozen=True)
class LoRARequest:
    """A LoRA adapter for a prompt. Its files are read when its name, number and path are first seen together."""

    lora_name: str
    lora_int_id: int
    """Any positive number."""
    lora_path: str
    """A folder that PEFT saved, or its repository on the hub."""
    base_model_name: str | None = None
    """Only a label."""
    load_inplace: bool = False
    """Read the files again in every call, because they may have changed."""

    def __post_init__(self) -> None:
        if isinstance(self.lora_path, os.PathLike):
            object.__setattr__(self, "lora_path", os.fspath(self.lora_path))
        for name in ("lora_name", "lora_path"):
            value = getattr(self, name)
            if not isinstance(value, str) or not value.strip():
                raise InvalidRequestError(f"{name} must be a non-empty string, not {reprlib.repr(value)}", name)
        if not is_integer(self.lora_int_id) or self.lora_int_id < 1:
            reason = f"lora_int_id must be a whole number of at least 1, not {reprlib.repr(self.lora_int_id)}"
            raise InvalidRequestError(reason, "lora_int_id")

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
