"""Shares the report's time among the checks and the timings. It imports no torch, so the device cannot harm it."""

import fnmatch
import json
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from hotshoe._types.errors import ConfigurationError, DeviceError
from hotshoe.conformance._report import models
from hotshoe.conformance._report.isolation import CallError, Child

ENGINES = ("hotshoe", "transformers", "vllm")
NOT_RUN = "not run"

_ON_DEVICE = "hotshoe.conformance._report.on_device"
_CHECKS_SHARE = 0.45
_CORES_FOR_A_CHECKER = 2
_MOST_CHECKERS = 6
_LEAST_MEMORY_TO_SHARE = 20 << 30  # for a timed model beside the checkers
_TIME_TO_FINISH = 0.03
_OUT_OF_TIME = "the time ran out; --minutes gives more"


class Workload(NamedTuple):
    name: str
    batch: int
    prompt_tokens: int
    steps: int
    """How many decode steps are timed. With none, the prompt is."""


# The largest is last, since one that fails ends the rest.
_WORKLOADS = (Workload("batch 1", 1, 1024, 64), Workload("4k prompt", 1, 4096, 0), Workload("batch 64", 64, 1024, 64))
_SMALL_WORKLOADS = (Workload("batch 1", 1, 8, 16), Workload("prompt", 1, 64, 0), Workload("batch 4", 4, 8, 16))


class Reporter:
    """Fills `findings`, which is whole and can be saved at any moment, and says each result as it comes."""

    def __init__(
        self,
        options: Mapping[str, Any],
        timed: Collection[str],
        scratch: Path,
        *,
        small: bool,
        seconds: float,
        check_seconds: float,
        say: Callable[[str], None],
    ) -> None:
        """`timed` names the models, whose checkpoints go into `scratch`."""
        self._models = {name: model for name, model in models.models(small=small).items() if name in timed}
        self._scratch = scratch
        self._small = small
        self._workloads = _SMALL_WORKLOADS if small else _WORKLOADS
        self._options = json.dumps(dict(options))
        self._deadline = time.monotonic() + seconds * (1 - _TIME_TO_FINISH)
        self._check_seconds = check_seconds
        self._say = say
        self._device = ""
        self.findings: dict[str, Any] = {"machine": None, "limits": None, "checks": {}, "timings": []}

    def open(self, device: str | None) -> None:
        with closing(Child()) as child:
            try:
                machine = child.call(f"{_ON_DEVICE}:describe", device, self._options, seconds=self._left())
            except CallError as error:
                self.findings["error"] = str(error)
                raise DeviceError(f"opening the device {error.status}: {error}") from error
        self.findings["machine"] = {**machine, "additional_config": json.loads(self._options)}
        self._device = machine["device"]

    def check(self, only: str) -> None:
        """Run conformance, in several processes if the device can be shared, since compiling takes most of the time."""
        deadline = time.monotonic() + self._left() * (_CHECKS_SHARE if self._models else 1)
        count = max(1, min(_MOST_CHECKERS, (os.cpu_count() or 1) // _CORES_FOR_A_CHECKER))
        machine = self.findings["machine"]
        # A killed process cannot remove its own files.
        children = [Child(TMPDIR=str(self._scratch)) for _ in range(1 if machine["exclusive"] else count)]
        rehearser = Child()
        has_room = not machine["exclusive"] and machine["memory_bytes"] >= _LEAST_MEMORY_TO_SHARE
        unrehearsed = deque(self._models if has_room else ())
        pool = ThreadPoolExecutor(len(children) + 1)
        waiting: deque[str] = deque()
        try:
            waiting.extend(self._list_checks(children[0], only, deadline))
            jobs = [pool.submit(self._run_checks, child, waiting, deadline) for child in children]
            jobs.append(pool.submit(self._rehearse, rehearser, unrehearsed, deadline))
            for job in jobs:
                job.result()
        finally:
            waiting.clear()
            unrehearsed.clear()
            for child in (*children, rehearser):
                child.close()
            pool.shutdown()

    def _rehearse(self, child: Child, waiting: deque[str], deadline: float) -> None:
        """Start each timed model once, so that its checkpoint and its kernels are there when its turn comes."""
        while waiting and time.monotonic() < deadline:
            name = waiting.popleft()
            with closing(child), suppress(CallError):  # the timing will meet the same error, and record it
                self._load(child, "hotshoe", name, lambda: deadline - time.monotonic(), small_cache=True)

    def _list_checks(self, child: Child, only: str, deadline: float) -> list[str]:
        """Order the checks so that the parts take turns: a run that is cut short has then seen some of each."""
        try:
            names = self._call(child, "list_checks", seconds=deadline - time.monotonic())
        except CallError as error:
            self._record_check("listing the checks", error.status, str(error))
            return []
        parts: dict[str, list[str]] = {}
        for name in names:
            if fnmatch.fnmatchcase(name, only):
                parts.setdefault(name.partition("/")[0], []).append(name)
                self.findings["checks"][name] = {"status": NOT_RUN, "detail": _OUT_OF_TIME}
        if not parts:
            raise ConfigurationError(f"no check matches {only!r}; names look like {names[-1]!r}")
        return [name for name in chain(*zip_longest(*parts.values())) if name]

    def _run_checks(self, child: Child, waiting: deque[str], deadline: float) -> None:
        while (left := deadline - time.monotonic()) > 0:
            try:
                name = waiting.popleft()
            except IndexError:
                return
            try:
                self._call(child, "list_checks", seconds=left)  # a new process's imports are not the check's fault
                seconds = min(self._check_seconds, deadline - time.monotonic())
                result = self._call(child, "run_check", name, seconds=seconds)
            except CallError as error:
                if error.status != "timed out" or time.monotonic() < deadline:
                    self._record_check(name, error.status, str(error))
                continue
            lacks_package = result.status == "failed" and result.detail.startswith("ModuleNotFoundError")
            self._record_check(name, NOT_RUN if lacks_package else result.status, result.detail, result.seconds)
            if result.status == "failed" and not self._is_sound(child):
                child.close()

    def _is_sound(self, child: Child) -> bool:
        try:
            return bool(self._call(child, "is_sound", seconds=min(self._check_seconds, self._left())))
        except CallError:
            return False

    def _record_check(self, name: str, status: str, detail: str, seconds: float = 0) -> None:
        self.findings["checks"][name] = {"status": status, "detail": detail, "seconds": round(seconds, 2)}
        if status not in ("passed", "skipped"):
            self._say(f"{status}: {name}: {detail.splitlines()[0]}")

    def time(self) -> None:
        """Time each engine on each model, ours first."""
        with closing(Child()) as child:
            try:
                self.findings["limits"] = self._call(child, "measure_limits", self._small, seconds=self._left() / 4)
            except CallError as error:
                self._say(f"{error.status}: measuring the device's limits: {error}")
        self.findings["models"] = {name: asdict(model) for name, model in self._models.items()}
        for engine in ENGINES:
            for name in self._models:
                self._time_model(engine, name)

    def _time_model(self, engine: str, name: str) -> None:
        model = self._models[name]
        rows: list[dict[str, Any]] = [
            {"engine": engine, "model": name, "workload": each.name, "status": NOT_RUN, "detail": _OUT_OF_TIME}
            for each in self._workloads
        ]
        self.findings["timings"] += rows
        if reason := self._reason_to_skip(engine, model):
            for row in rows:
                row["detail"] = reason
            return
        self._say(f"timing {engine} on the {name} model")
        with closing(Child()) as child:
            try:
                warnings = self._load(child, engine, name, self._patience)
                for workload, row in zip(self._workloads, rows, strict=True):
                    arguments = (*workload[1:], model.vocab_size)
                    seconds = child.call(f"{_ON_DEVICE}:time_workload", *arguments, seconds=self._patience())
                    if seconds is None:
                        row["detail"] = "the times vary by more than the decodes take; is something else running?"
                        continue
                    row.update(self._rates(model, workload, seconds), status="measured", detail="; ".join(warnings))
            except CallError as error:
                if error.status == "timed out" and self._left() <= 0:
                    return
                self._say(f"{error.status}: {str(error).splitlines()[0]}")
                for row in rows:
                    if row["status"] == NOT_RUN:
                        row.update(status=error.status, detail=str(error))

    def _load(
        self, child: Child, engine: str, name: str, seconds: Callable[[], float], *, small_cache: bool = False
    ) -> list[str]:
        folder = self._scratch / name
        if not folder.exists():
            child.call(f"{models.__name__}:save", self._models[name], folder, seconds=seconds())
        sizes = {
            "max_num_seqs": max(each.batch for each in self._workloads),
            "max_model_len": max(each.prompt_tokens + 2 * each.steps for each in self._workloads) + 2,
        }
        if small_cache:
            sizes["kv_cache_memory_bytes"] = 1 << 30
        arguments = (engine, folder, self.findings["machine"], self._options, sizes)
        return list(child.call(f"{_ON_DEVICE}:load", *arguments, seconds=seconds()))

    def _patience(self) -> float:
        """A part of a timing that hangs loses half the time left, but one that is only late is not called hung."""
        return min(self._left(), max(self._left() / 2, self._check_seconds))

    def _reason_to_skip(self, engine: str, model: models.RandomModel) -> str | None:
        if self.findings["machine"]["versions"][engine] is None:
            return "not installed"
        if engine == "transformers" and model.weights != "dense":
            return "it needs other packages for quantised weights"
        if engine == "vllm" and self._device.partition(":")[2] not in ("", "0"):
            return "it would take the first device; hide those before this one"
        return _OUT_OF_TIME if self._left() <= 0 else None

    def _rates(self, model: models.RandomModel, workload: Workload, seconds: float) -> dict[str, Any]:
        if workload.steps:
            tokens = workload.batch
            limit = "bytes_per_second"
            work = model.decode_bytes(workload.batch, workload.prompt_tokens + workload.steps * 3 // 2)
        else:
            tokens = workload.prompt_tokens
            limit = "flops_per_second"
            work = model.prompt_flops(tokens)
        limits = self.findings["limits"]
        share = work / seconds / limits[limit] if limits else None
        return {"tokens_per_second": tokens / seconds, "share": share, "share_of": limit}

    def _call(self, child: Child, function: str, *arguments: Any, seconds: float) -> Any:
        return child.call(f"{_ON_DEVICE}:{function}", self._device, self._options, *arguments, seconds=seconds)

    def _left(self) -> float:
        return self._deadline - time.monotonic()
