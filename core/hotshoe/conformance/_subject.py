"""The device under test, and engines with random weights on it and on the reference."""

import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, models

from hotshoe._api.request_factory import RequestFactory
from hotshoe._discovery import Plugins
from hotshoe._types.engine_args import EngineArgs
from hotshoe.checkpoint.config import ModelConfig
from hotshoe.checkpoint.pooling_rules import PoolingRules
from hotshoe.checkpoint.source import ModelSource
from hotshoe.conformance._compare import MismatchError
from hotshoe.conformance._op_by_op import op_by_op
from hotshoe.conformance._platforms import SmallReferencePlatform
from hotshoe.engine.features import MissingFeatureError
from hotshoe.engine.startup.build import start
from hotshoe.engine.worker import Worker
from hotshoe.plugin import Platform, SchedulingLimits, Task

VOCAB_SIZE = 211
_ANY_DECODER = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}


class Check(NamedTuple):
    name: str
    run: Callable[[], None] | None
    skipped_because: str = ""
    note: str = ""
    """The result's `detail` if it passes."""


class Subject:
    """The platform under test, beside the reference."""

    def __init__(self, name: str, platform: Platform, plugins: Plugins) -> None:
        self.name = name
        self.platform = op_by_op(platform)
        """For the checks of single parts."""
        self._whole_platform = platform
        self.plugins = plugins
        self.reference = SmallReferencePlatform()
        self.capabilities = platform.capabilities()
        self._scratch = tempfile.TemporaryDirectory(prefix="hotshoe-")

    def loosest_types(self, dtype: str, *, cached: bool) -> tuple[torch.dtype, ...]:
        """The types that set a check's tolerance. A platform's word does not loosen what "float32" promises."""
        if dtype == "float32":
            return (torch.float32,)
        precision = self.platform.precision(dtype)
        return (precision.activations, precision.cache) if cached else (precision.activations,)

    def engine(
        self, config: Mapping[str, Any], task: Task, *, on_reference: bool = False, **options: Any
    ) -> RequestFactory:
        platform = self.reference if on_reference else self._whole_platform
        return RequestFactory(start(self._arguments(config, task, options), self.name, platform, self.plugins))

    def limits(self, task: Task) -> SchedulingLimits:
        """Ask the task's runner, which takes a model to construct but loads nothing."""
        return self.worker(_ANY_DECODER, task).limits

    def worker(self, config: Mapping[str, Any], task: Task, **options: Any) -> Worker:
        """Construct a model and the parts that would run it, with no weights."""
        args = self._arguments(config, task, options)
        source = ModelSource(args.model)
        model_config = ModelConfig(source, args, self.plugins)
        rules = None if task == "generate" else PoolingRules()
        try:
            return Worker(self._whole_platform, source, model_config, args, rules)
        except MissingFeatureError:
            raise
        except Exception as error:
            runner = "generation_runner" if task == "generate" else "pooling_runner"
            raise MismatchError(
                f"the platform declares its task, but {runner} or a part it needs raised {error!r}"
            ) from error

    def _arguments(self, config: Mapping[str, Any], task: Task, options: Mapping[str, Any]) -> EngineArgs:
        folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
        special = {"bos_token_id": 1, "eos_token_id": 2}
        (folder / "config.json").write_text(json.dumps({"vocab_size": VOCAB_SIZE, **special, **config}))
        save_any_tokenizer(words := folder / "tokenizer")
        return EngineArgs(
            str(folder), tokenizer=str(words), task=task, load_format="dummy", **{"use_tqdm_on_load": False, **options}
        )


def save_any_tokenizer(folder: Path) -> None:
    """In a folder of its own, it is not taken for the kind that the model's type has."""
    folder.mkdir()
    Tokenizer(models.WordLevel({"a": 0}, unk_token="a")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
