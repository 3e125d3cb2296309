from collections.abc import Sequence

from hotshoe._engine_args import EngineArgs
from hotshoe._errors import HotshoeError


def share_memory(models: Sequence[EngineArgs]) -> Sequence[EngineArgs | HotshoeError]:
    return models
