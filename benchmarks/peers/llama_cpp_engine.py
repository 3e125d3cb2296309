"""llama.cpp as a contestant: continuous batching over its C interface."""

import ctypes
import sys
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from benchmarks.contestant import Job, serve

_STEP_TOKENS = 512
_SEATS = 16
_SEAT_TOKENS = 1280


@dataclass
class _Client:
    seat: int
    unfed: list[int]
    wanted: int
    output: list[int]
    position: int = 0


class LlamaCpp:
    def __init__(self, path: str, weights: str, threads: int) -> None:
        llama_cpp.llama_log_set(_ignore_log, None)
        llama_cpp.llama_backend_init()
        path = path if weights == "F16" else _quantized(path, weights)
        model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
        if not model:
            raise SystemExit(f"llama.cpp could not load {path}")
        self._model = model
        self._threads = threads
        self._context = self._new_context(_SEATS, _SEAT_TOKENS)
        self._batch = llama_cpp.llama_batch_init(_STEP_TOKENS, 0, 1)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def generate(self, jobs: list[Job], clients: int) -> list[list[int]]:
        outputs: list[list[int]] = [[] for _ in jobs]
        queue = deque(zip(jobs, outputs, strict=True))
        seated: dict[int, _Client] = {}
        while queue or seated:
            for seat in sorted(set(range(clients)) - set(seated))[: len(queue)]:
                (prompt, new_tokens), output = queue.popleft()
                seated[seat] = _Client(seat, prompt, new_tokens, output)
            # Decodes first, and in the order of their seats, which llama.cpp batches best.
            self._step(sorted(seated.values(), key=lambda client: (len(client.unfed) > 1, client.seat)))
            for client in [client for client in seated.values() if len(client.output) == client.wanted]:
                llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), client.seat, -1, -1)
                del seated[client.seat]
        return outputs

    def time_phases(self, prompt: list[int], new_tokens: int) -> list[float]:
        """Return the seconds to the first token and from there to the last, in a context of its own."""
        usual = self._context
        self._context = self._new_context(1, len(prompt) + new_tokens)
        client = _Client(0, prompt, new_tokens, [])
        seconds = []
        for wanted in (1, new_tokens):
            start = time.perf_counter()
            while len(client.output) < wanted:
                self._step([client])
            seconds.append(time.perf_counter() - start)
        llama_cpp.llama_free(self._context)
        self._context = usual
        return seconds

    def save_logits(self, passages: list[list[int]], path: str) -> None:
        """Write every position's logits, for passages of one length that each fit in a step."""
        batch, rows = self._batch, []
        for passage in passages:
            batch.n_tokens = len(passage)
            for row, token in enumerate(passage):
                batch.token[row], batch.pos[row], batch.logits[row] = token, row, True
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
            self._decode()
            logits = llama_cpp.llama_get_logits(self._context)
            rows.append(np.ctypeslib.as_array(logits, (len(passage), self._vocab_size)).copy())
            llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, -1, -1)
        np.save(path, rows)

    def _new_context(self, seats: int, seat_tokens: int) -> Any:
        options = llama_cpp.llama_context_default_params()
        options.n_batch, options.n_seq_max, options.n_ctx = _STEP_TOKENS, seats, seats * seat_tokens
        options.n_threads = options.n_threads_batch = self._threads
        options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        return llama_cpp.llama_init_from_model(self._model, options)

    def _decode(self) -> None:
        if status := llama_cpp.llama_decode(self._context, self._batch):
            raise SystemExit(f"llama_decode returned {status}")

    def _step(self, clients: list[_Client]) -> None:
        batch, answered = self._batch, []
        batch.n_tokens = 0
        for client in clients:
            room = _STEP_TOKENS - batch.n_tokens
            fed, client.unfed = client.unfed[:room], client.unfed[room:]
            for row, token in enumerate(fed, batch.n_tokens):
                batch.token[row], batch.pos[row], batch.logits[row] = token, client.position, False
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, client.seat
                client.position += 1
            batch.n_tokens += len(fed)
            if not client.unfed:
                batch.logits[batch.n_tokens - 1] = True
                answered.append((client, batch.n_tokens - 1))
        self._decode()
        for client, row in answered:
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, row), (self._vocab_size,))
            client.unfed = [int(logits.argmax())]
            client.output += client.unfed


def _quantized(source: str, weights: str) -> str:
    target, options = source.replace("F16", weights), llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{weights}")
    if not Path(target).exists():
        if llama_cpp.llama_model_quantize(source.encode(), f"{target}.partial".encode(), ctypes.byref(options)):
            raise SystemExit(f"llama.cpp could not quantise {source}")
        Path(f"{target}.partial").rename(target)
    return target


_ignore_log = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda level, text, data: None)

if __name__ == "__main__":
    engine = LlamaCpp(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    serve(generate=engine.generate, time_phases=engine.time_phases, save_logits=engine.save_logits)
