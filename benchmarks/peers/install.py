"""Installs the peers from their packages, and converts models for them. Nothing is done twice."""

import os
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.contestant import ROOT, Contestant

_PACKAGES = (
    "llama-cpp-python==0.3.38",
    "gguf",
    "openvino-genai==2026.4.1.0",
    "optimum-intel",
    "nncf",
    "onnxruntime==1.32.0",
)
_GGUF_TYPES = {16: "F16", 8: "Q8_0", 4: "Q4_0"}
_OPENVINO_FORMATS = {16: ["fp16"], 8: ["int8"], 4: ["int4", "--group-size", "32"]}


class Peers:
    def __init__(self, venv: Path, threads: int) -> None:
        self._venv, self._python, self._threads = venv, venv / "bin" / "python", str(threads)
        os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
        if not (stamp := venv / "installed").exists():
            import torch

            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            self._run("pip", "install", f"torch=={torch.__version__.partition('+')[0]}", *_PACKAGES)
            # OpenVINO reports no usage without the first. The second does not import beside every torch.
            self._run("pip", "uninstall", "--yes", "openvino-telemetry", "torchvision")
            stamp.touch()

    def generating(self, model: Path, name: str, bits: int) -> list[Contestant]:
        return [self.llama_cpp(model, name, bits), self.openvino(model, name, bits)]

    def openvino(self, model: Path, name: str, bits: int) -> Contestant:
        folder = self._export(model, f"{name}-openvino-{bits}", _OPENVINO_FORMATS[bits])
        return self._start(f"OpenVINO {_OPENVINO_FORMATS[bits][0]}", "openvino_engine", folder)

    def llama_cpp(self, model: Path, name: str, bits: int, writer: str = "write_gguf") -> Contestant:
        return self.llama_cpp_on(model, name, _GGUF_TYPES[bits], writer)

    def gguf_file(self, name: str, weights: str) -> Path:
        """Where a model is as GGUF, once llama.cpp has answered from it."""
        return self._venv / f"{name}-{weights}.gguf"

    def llama_cpp_on(self, model: Path, name: str, weights: str, writer: str = "write_gguf") -> Contestant:
        gguf = self.gguf_file(name, "F16")
        if not gguf.exists():
            self._run(f"benchmarks.peers.{writer}", model, gguf)
        return self._start(f"llama.cpp {weights}", "llama_cpp_engine", gguf, weights)

    def embedding(self, model: Path) -> list[Contestant]:
        onnx = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        return [
            self._start(name, "embedding_engines", name, onnx, model / "tokenizer.json")
            for name in ("ONNX Runtime", "OpenVINO (f32)", "OpenVINO (default)")
        ]

    def _export(self, model: Path, name: str, weights: list[str]) -> Path:
        folder, partial = self._venv / name, self._venv / "partial"
        if not folder.exists():
            options = (
                "-m",
                str(model),
                "--task",
                "text-generation-with-past",
                "--weight-format",
                *weights,
                str(partial),
            )
            self._run("optimum.commands.optimum_cli", "export", "openvino", *options)
            partial.rename(folder)
        return folder

    def _start(self, name: str, module: str, *arguments: str | Path) -> Contestant:
        return Contestant(name, [self._python, "-m", f"benchmarks.peers.{module}", *arguments, self._threads])

    def _run(self, module: str, *arguments: str | Path) -> None:
        subprocess.run([self._python, "-m", module, *arguments], check=True, cwd=ROOT, stdout=sys.stderr)
