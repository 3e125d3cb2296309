"""llama.cpp as a contestant: continuous batching over its C interface. Runs in the peers' venv."""

import ctypes
import sys
from collections import deque
from dataclasses import dataclass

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
    def __init__(self, path: str, threads: int) -> None:
        llama_cpp.llama_log_set(_ignore_log, None)
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
        if not model:
            raise SystemExit(f"llama.cpp could not load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_batch, options.n_seq_max, options.n_ctx = _STEP_TOKENS, _SEATS, _SEATS * _SEAT_TOKENS
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context = llama_cpp.llama_init_from_model(model, options)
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
        if status := llama_cpp.llama_decode(self._context, batch):
            raise SystemExit(f"llama_decode returned {status}")
        for client, row in answered:
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, row), (self._vocab_size,))
            client.unfed = [int(logits.argmax())]
            client.output += client.unfed


_ignore_log = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda level, text, data: None)

if __name__ == "__main__":
    serve(LlamaCpp(sys.argv[1], int(sys.argv[2])).generate)
