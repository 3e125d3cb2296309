import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from hotshoe import LLM, SamplingParams
from hotshoe.conformance import pytest_suite

test_conformance = pytest_suite("acme")


@pytest.mark.parametrize("device", ["acme", "cpu"])
def test_a_quantised_biogpt_matches_transformers(tmp_path, device):
    torch.manual_seed(0)
    sizes = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_attention_heads=2, num_hidden_layers=2)
    reference = transformers.BioGptForCausalLM(transformers.BioGptConfig(**sizes)).eval().requires_grad_(False)
    for parameter in reference.parameters():
        parameter.normal_(std=0.3)
    reference.save_pretrained(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)

    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name, module in reference.biogpt.layers.named_modules(prefix="biogpt.layers"):
        if isinstance(module, torch.nn.Linear):
            absmax = tensors.pop(f"{name}.weight").abs().amax(1)
            codes = (module.weight / absmax[:, None] * 127).round()
            tensors |= {f"{name}.codes": codes.to(torch.int8), f"{name}.absmax": absmax}
            module.weight.copy_(codes * absmax[:, None] / 127)
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "acme-int8"}}))

    prompt, params = [5, 9, 31, 7], SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    sample = LLM(tmp_path, device=device, dtype="float32").generate({"prompt_token_ids": prompt}, params)[0].outputs[0]
    expected = reference(torch.tensor([prompt + sample.token_ids])).logits[0, 3:-1].log_softmax(-1).max(-1)
    assert sample.token_ids == expected.indices.tolist()
    assert sample.cumulative_logprob == pytest.approx(expected.values.sum().item(), abs=1e-3)
