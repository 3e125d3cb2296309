"""ONNX Runtime and OpenVINO as contestants. One text a call needs no padding, and is their fastest."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from benchmarks.contestant import serve


def _open(name: str, model: str, threads: int) -> Callable[[dict[str, Any]], Any]:
    if name.startswith("OpenVINO"):
        import openvino

        hint = {"INFERENCE_PRECISION_HINT": "f32"} if name.endswith("(f32)") else {}
        properties = {"INFERENCE_NUM_THREADS": threads, **hint}
        compiled: Callable[[dict[str, Any]], Any] = openvino.Core().compile_model(model, "CPU", properties)
        return compiled

    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    return lambda inputs: session.run(None, inputs)


def main(name: str, model: str, tokenizer_file: str, threads: str) -> None:
    run, tokenizer = _open(name, model, int(threads)), Tokenizer.from_file(tokenizer_file)
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def vector(token_ids: list[int]) -> Any:
        ids = np.array([token_ids])
        mean = run({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})[0][
            0
        ].mean(0)
        return mean / np.linalg.norm(mean)

    def embed(batches: list[list[str]]) -> Any:
        vectors = [vector(encoding.ids) for texts in batches for encoding in tokenizer.encode_batch(texts)]
        return vectors[0].tolist()

    serve(embed=embed)


if __name__ == "__main__":
    main(*sys.argv[1:])
