"""The adapters that one model's calls name."""

import hashlib
import reprlib
import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace

from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import InvalidRequestError
from hotshoe._types.lora_request import LoRARequest
from hotshoe.checkpoint.lora import LoraTargets, open_adapter, read_adapter
from hotshoe.checkpoint.source import ModelSource
from hotshoe.engine.lora.slots import Adapter

_USUALLY_KEPT = 16


class AdapterStore:
    """Reads adapters, and keeps those that were used last in the host's memory. Any thread may call it.

    `own` is the adapter that came with the model, if any.
    """

    def __init__(self, args: EngineArgs, targets: LoraTargets, own: ModelSource | None) -> None:
        self._args = args
        self.targets = targets
        self._most_kept = args.max_cpu_loras or max(args.max_loras, _USUALLY_KEPT)
        self._kept: OrderedDict[LoRARequest, Adapter] = OrderedDict()
        self._lock = threading.Lock()
        self.default = self._read(own) if own else None
        """For the requests that name none."""

    def read(self, path: str) -> Adapter:
        """Read an adapter that the caller will keep."""
        return self._read(open_adapter(path, download_dir=self._args.download_dir, token=self._args.hf_token))

    def find_each(self, wanted: Iterable[object]) -> list[Adapter | None]:
        """Return the adapter for each `LoRARequest`, adapter or None of one call."""
        found: dict[LoRARequest, Adapter] = {}
        adapters: list[Adapter | None] = []
        for each in wanted:
            if isinstance(each, LoRARequest):
                if each not in found:
                    found[each] = self._find(each)
                adapters.append(found[each])
            elif isinstance(each, Adapter | None):
                adapters.append(each or self.default)
            else:
                reason = (
                    f"lora_request must be a LoRARequest, or a list with one for each prompt, not {reprlib.repr(each)}"
                )
                raise InvalidRequestError(reason, "lora_request")
        return adapters

    def _find(self, request: LoRARequest) -> Adapter:
        key = replace(request, base_model_name=None, load_inplace=False)
        with self._lock:
            adapter = None if request.load_inplace else self._kept.get(key)
        adapter = adapter or self.read(request.lora_path)
        with self._lock:
            self._kept[key] = adapter
            self._kept.move_to_end(key)
            if len(self._kept) > self._most_kept:
                self._kept.popitem(last=False)
        return adapter

    def _read(self, source: ModelSource) -> Adapter:
        matrices = read_adapter(source, self.targets, self._args.max_lora_rank)
        digest = hashlib.sha256()
        for name, (a, b) in sorted(matrices.items()):
            digest.update(f"{name} {len(a)} ".encode())
            digest.update(a.tobytes())
            digest.update(b.tobytes())
        return Adapter(digest.digest(), matrices)
