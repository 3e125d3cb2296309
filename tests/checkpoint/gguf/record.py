"""Has llama.cpp write what is in `files`: python -m tests.checkpoint.gguf.record FOLDER_OF_ITS_PROGRAMS

They were made with build 9222 from conda-forge: `micromamba create -p DIR -c conda-forge 'llama.cpp=*=cpu*'`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support.gguf_files import FAMILIES, PROMPT, tiny_model, write_gguf

FILES = Path(__file__).with_name("files")
RECORDED_VALUES = 24
TEXTS = [" the  cats", "dog</s> ran<s>it", "sitting\n\tin a café 🐈", "Mat, MAT!"]
# Every type that stays compressed. llama.cpp keeps MXFP4 for experts, so tests have its Python library write that.
TYPES = {
    "0.attn_q": "q4_k",
    "0.attn_k": "q4_k",
    "0.attn_v": "q6_k",
    "0.attn_output": "q5_k",
    "0.ffn_gate": "q2_k",
    "0.ffn_up": "q2_k",
    "0.ffn_down": "q3_k",
    "1.attn_q": "q4_0",
    "1.attn_k": "q8_0",
    "1.attn_v": "q5_1",
    "1.attn_output": "q4_1",
    "1.ffn_gate": "iq4_nl",
    "1.ffn_up": "iq4_xs",
    "1.ffn_down": "q5_0",
}


def main(programs, scratch):
    def run(program, *arguments):
        done = subprocess.run(
            [programs / program, *map(str, arguments)], capture_output=True, text=True, errors="replace"
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    def tokenise(path, text):
        return json.loads(run("llama-tokenize", "-m", path, "-p", text, "--ids", "--log-disable", "--no-escape"))

    def answer(path, *options):
        out = scratch / path.stem
        settings = ("-t", 1, "-c", 256, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", *options)
        run("llama-debug", "-m", path, "-p", PROMPT, "--save-logits", "--logits-output-dir", out, *settings)
        (values,) = (each for each in out.glob("*.bin") if "tokens" not in each.name)
        rounded = [round(float(value), 5) for value in np.fromfile(values, np.float32)[:RECORDED_VALUES]]
        return {"prompt": tokenise(path, PROMPT), "values": rounded}

    answers = {}
    for family in FAMILIES:
        path = write_gguf(scratch / f"{family}.gguf", family)
        answers[family] = answer(path, "--embedding", "--embd-normalize", 2) if family == "bert" else answer(path)
        if family in ("llama", "bert"):
            answers[family]["texts"] = {text: tokenise(path, text) for text in TEXTS}

    sizes = dict(hidden_size=256, intermediate_size=256, num_attention_heads=8)
    whole = write_gguf(scratch / "whole.gguf", "llama3", tiny_model("llama3", **sizes))
    choices = [option for name, kind in TYPES.items() for option in ("--tensor-type", f"blk.{name}.weight={kind}")]
    run("llama-quantize", *choices, whole, scratch / "mixed.gguf", "Q4_K_M", 1)
    run("llama-gguf-split", "--split-max-tensors", 12, scratch / "mixed.gguf", FILES / "tiny-Q4_K_M")
    lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in answers.items()]
    (FILES / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
