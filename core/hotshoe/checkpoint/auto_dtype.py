"""What `dtype="auto"` means for a model, on a device whose 16-bit types are equally fast."""

from hotshoe.checkpoint.config import ModelConfig
from hotshoe.plugin import Capabilities

# Families whose activations pass float16's range, by how their `model_type` begins.
_OVERFLOWS_FLOAT16 = ("gemma2", "gemma3", "gemma4", "glm4", "plamo2")


def resolve_dtype(asked: str, config: ModelConfig, capabilities: Capabilities) -> str:
    """Return the value to give to `Platform.precision`."""
    if asked != "auto" or not capabilities.dtype_follows_model:
        return asked
    dtypes = capabilities.dtypes
    if str(config.fields.get("model_type")).startswith(_OVERFLOWS_FLOAT16):
        return next((each for each in dtypes if each != "float16"), asked)
    stored = config.fields.get("dtype") or config.fields.get("torch_dtype") or "float32"
    # float16 has three more bits of precision than bfloat16, which an embedding shows.
    prefers_float16 = stored == "float16" or (stored == "float32" and config.task != "generate")
    return "float16" if prefers_float16 and "float16" in dtypes else asked
