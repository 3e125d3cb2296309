"""What the engine, each of its workers and `hotshoe plan` all read and check before any weight is touched."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from hotshoe._discovery import Plugins
from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError, DeviceError, ModelLoadError
from hotshoe._types.speculative_config import SpeculativeConfig
from hotshoe.checkpoint.adapted_source import with_its_base
from hotshoe.checkpoint.config import ModelConfig
from hotshoe.checkpoint.containers import open_source
from hotshoe.checkpoint.lora import AdapterConfig
from hotshoe.checkpoint.pooling_rules import read_pooling_rules
from hotshoe.checkpoint.source import ADAPTER_CONFIG, ModelSource
from hotshoe.checkpoint.tensors import StoredTensor
from hotshoe.engine.draft_worker import DraftWorker, WorkerWithDraft
from hotshoe.engine.startup.draft_files import draft_args, names_the_target, naming_the_draft, require_same_vocabulary
from hotshoe.engine.worker import Worker
from hotshoe.layers import Ranks
from hotshoe.plugin import Platform
from hotshoe.text.tokenizer import Tokenizer

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def require_dtype(args: EngineArgs, device: str, platform: Platform) -> None:
    dtypes = platform.capabilities().dtypes
    if args.dtype not in ("auto", *dtypes):
        raise ConfigurationError(f"the device {device!r} has no {args.dtype}; it has {', '.join(dtypes)}")


class ModelFiles:
    """A model's small files, read under the user's options."""

    def __init__(self, args: EngineArgs, plugins: Plugins) -> None:
        self._containers = list(plugins.containers.values())
        self.args = args
        source = self._source(args.model, args.revision, ADAPTER_CONFIG)
        self.own_adapter = source if source.has(ADAPTER_CONFIG) else None
        if self.own_adapter:
            adapter = AdapterConfig(source)
            source = with_its_base(source, adapter, self._source)
            rank = max(adapter.largest_rank, args.max_lora_rank if args.enable_lora else 1)
            self.args = args = replace(args, enable_lora=True, max_lora_rank=rank)
        self.source = source
        if args.load_format == "gguf" and source.container_name != "gguf":
            raise ConfigurationError(f"{args.model} is not a GGUF file, so leave out load_format='gguf'")
        if source.container_name and args.quantization == source.container_name:  # as vLLM would have it said
            self.args = args = replace(args, quantization=None)
        if args.hf_config_path:
            source.other_config = self._source(args.hf_config_path, None, "config.json").read_json("config.json")
            if source.other_config is None:
                raise ModelLoadError(f"{args.hf_config_path}, which hf_config_path names, has no config.json")
        self.config = config = ModelConfig(source, args, plugins)
        if config.task == "generate" and args.pooler_config:
            raise ConfigurationError("pooler_config has no effect on a model that generates; add runner='pooling'")
        if config.task != "generate" and args.kv_cache_dtype != "auto":
            raise ConfigurationError("kv_cache_dtype has no effect on a pooling model, which has no KV cache")
        self.rules = None if config.task == "generate" else read_pooling_rules(source, config, args.pooler_config)
        self.speculation = SpeculativeConfig.parse(args.speculative_config)
        self.draft: ModelFiles | None = None
        if self.speculation and self.speculation.method == "draft_model":
            self.draft = self._open_draft(self.speculation, plugins)

    @property
    def draft_is_copy(self) -> bool:
        """Whether the draft model is this same checkpoint."""
        return self.draft is not None and self.draft.source.pinned == self.source.pinned

    def check_draft_vocabulary(self, tokenizer: Tokenizer | None = None) -> None:
        if self.draft and not self.draft_is_copy:
            tokenizer = tokenizer or self.tokenizer()
            with naming_the_draft(self.draft.args.model):
                require_same_vocabulary(tokenizer, self.draft.tokenizer())

    def tokenizer(self) -> Tokenizer:
        args, source = self.args, self.source
        if args.tokenizer or args.tokenizer_revision:
            source = self._source(args.tokenizer or args.model, args.tokenizer_revision, *_TOKENIZER_FILES)
        return Tokenizer(
            source.tokenizer_folder,
            source.name,
            None if args.tokenizer or source.container_name else self.config.transformers,
            trust_remote_code=args.trust_remote_code,
            lower_case=bool(self.rules and self.rules.lower_case),
        )

    def worker(
        self,
        device: str,
        platform: Platform,
        ranks: Ranks | None = None,
        tensors: Mapping[str, StoredTensor] | None = None,
        draft_tensors: Mapping[str, StoredTensor] | None = None,
    ) -> Worker:
        require_dtype(self.args, device, platform)
        task, tasks = self.config.task, platform.capabilities().tasks
        if task not in tasks:
            raise DeviceError(f"the device {device!r} cannot {task}; it can {', '.join(tasks)}")
        arguments = (platform, self.source, self.config, self.args, self.rules, ranks, tensors)
        if self.draft:
            return WorkerWithDraft(*arguments, new_draft=partial(self._draft_worker, ranks or Ranks(), draft_tensors))
        return Worker(*arguments)

    def requested_max_model_len(self, positions: int, tokenizer: Tokenizer | None = None) -> int:
        """Return the user's `max_model_len`, or else the model's own, whether it fits in memory or not.

        Only a pooling model's can depend on its tokenizer, which is then loaded unless it is given.
        """
        if asked := self.args.max_model_len:
            if asked > positions:
                raise ConfigurationError(f"max_model_len={asked} exceeds the model's {positions} positions")
            return asked
        if not self.rules:
            return positions
        stated = self.rules.max_seq_length or (tokenizer or self.tokenizer()).transformers.model_max_length
        return min(positions, int(stated))

    def _open_draft(self, speculation: SpeculativeConfig, plugins: Plugins) -> "ModelFiles":
        if self.rules:
            raise ConfigurationError(f"speculative_config: {self.args.model} does not generate, so it needs no draft")
        args = draft_args(self.args, speculation)
        with naming_the_draft(args.model):
            draft = ModelFiles(args, plugins)
            if draft.rules:
                raise ConfigurationError("it does not generate")
            if draft.source.pinned == self.source.pinned and not names_the_target(self.args, speculation):
                return self._open_draft(replace(speculation, model=None, revision=None), plugins)  # by another name
        return draft

    def _draft_worker(self, ranks: Ranks, tensors: Mapping[str, StoredTensor] | None, target: Worker) -> DraftWorker:
        assert self.draft
        assert self.speculation
        draft = self.draft
        is_whole = ranks.count > 1 and self.speculation.draft_tensor_parallel_size == 1
        args = replace(draft.args, block_size=self.args.block_size, enable_lora=False)  # it only guesses
        arguments = (
            target.parts.platform,
            draft.source,
            draft.config,
            args,
            None,
            None if is_whole else ranks,
            tensors,
        )
        with naming_the_draft(args.model):
            return DraftWorker(*arguments, target=target, is_copy=self.draft_is_copy and not is_whole)

    def _source(self, name: str, revision: str | None, *enough: str) -> ModelSource:
        args = self.args
        hub = {"revision": revision, "download_dir": args.download_dir, "token": args.hf_token}
        return open_source(name, self._containers, exact=args.dtype == "float32", enough=enough, **hub)
