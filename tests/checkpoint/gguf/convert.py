"""Has llama.cpp's own converter write each family, and compares our answers on its files with transformers'.

    PYTHONPATH=SOURCE:SOURCE/gguf-py python -m tests.checkpoint.gguf.convert

SOURCE is a checkout of llama.cpp. This was last run on the one in llama-cpp-python 0.3.38.
"""

import json
import tempfile
from pathlib import Path

import gguf
import torch

from tests.support.adapters import largest_error
from tests.support.gguf_files import FAMILIES, add_metadata, load, tiny_model, tokenizer_metadata
from tests.support.reference import greedy

PROMPT = {"prompt_token_ids": list(range(5, 55))}
EXTRA_FIELDS = {"bert": {"num_key_value_heads": 4}, "phimoe": {"original_max_position_embeddings": 256}}
FUSES_EXPERTS = ("qwen3next", "qwen35moe")


def convert(model, family, folder, *, fused):
    from conversion import get_model_class

    model.save_pretrained(folder)
    # Gemma 3's converter counts the tokens here. Otherwise it knows no vocabulary as small as ours, so is given it.
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": [""] * model.config.vocab_size}, "added_tokens": []})
    )
    kind = get_model_class(type(model).__name__.replace("Phimoe", "PhiMoE"))
    kind.no_mtp = True
    options = {"fuse_qkv": fused, "fuse_gate_up_exps": fused and family in FUSES_EXPERTS}
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf", **options)
    writing = getattr(converter, "impl", converter)
    writing.set_vocab = lambda: add_metadata(writing.gguf_writer, tokenizer_metadata(family))
    converter.write()
    return folder / "model.gguf"


@torch.no_grad()
def error_of(path, model):
    if model.can_generate():
        return largest_error(load(path).generate(PROMPT, greedy(3, prompt_logprobs=3)), [model])
    (result,) = load(path, pooler_config={"pooling_type": "MEAN", "use_activation": False}).embed(PROMPT)
    expected = model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].mean(0)
    return float((torch.tensor(result.outputs.embedding) - expected).abs().max())


def main():
    for family in FAMILIES:
        model = tiny_model(family, **EXTRA_FIELDS.get(family, {}))
        for fused in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                error = error_of(convert(model, family, Path(folder), fused=fused), model)
            print(f"{family}, fused={fused}: {error:.1e}")
            assert error < 1e-4


if __name__ == "__main__":
    main()
