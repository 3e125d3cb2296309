"""Random LoRA adapters, saved by PEFT itself, and PEFT's own results with them."""

import copy

import peft
import torch

from tests.support.reference import greedy, random_prompts

PROMPTS = random_prompts(45, 1, 14, 20)


def save_adapter(folder, base, seed=0, **settings):
    """`base` is a transformers model, which stays as it is. Returns PEFT's model, as the reference."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **settings})
    model = peft.get_peft_model(copy.deepcopy(base), config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(std=0.15)
    model.save_pretrained(folder)
    return model.eval()


def generate(llm, adapters, prompts=PROMPTS, max_tokens=4):
    """Runs the prompts together, each with its own `LoRARequest` or None."""
    params = greedy(max_tokens, prompt_logprobs=2)
    return llm.generate(prompts[: len(adapters)], params, lora_request=adapters, use_tqdm=False)


@torch.no_grad()
def largest_error(results, references):
    """Compares every log-probability in each result with that of its own reference model."""
    errors = []
    for result, reference in zip(results, references, strict=True):
        sample = result.outputs[0]
        token_ids = torch.tensor([result.prompt_token_ids + sample.token_ids])
        expected = reference(input_ids=token_ids, use_cache=False).logits[0, :-1].log_softmax(-1)
        rows = [*(result.prompt_logprobs or [])[1:], *sample.logprobs]
        for row, truth in zip(rows, expected[-len(rows) :], strict=True):
            errors += [abs(entry.logprob - float(truth[token])) for token, entry in row.items()]
    return max(errors)
