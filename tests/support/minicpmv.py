"""A tiny MiniCPM-V 2.6 in the real layout, and a reference for it made of torch's and transformers' own modules."""

import itertools
import json
import math

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionConfig, Idefics2VisionTransformer

from tests.support import checkpoints

MARKER = "(<image>./</image>)"
QUERIES, SIDE, PATCH = 6, 84, 14
SPECIAL = ["<unk>", "<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>"]
# As in the real tower, neither the head size nor the inner width is a power of two or a multiple of 64.
TOWER = dict(hidden_size=48, intermediate_size=80, num_hidden_layers=2, num_attention_heads=2)
TOWER |= dict(image_size=980, patch_size=PATCH)
TEXT = dict(hidden_size=256, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)


def make_tokenizer():
    tokenizer = checkpoints.byte_level_tokenizer()
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    return tokenizer


class Reference(nn.Module):
    """Its tensors have the real checkpoint's names."""

    def __init__(self):
        super().__init__()
        self.tokenizer, size = make_tokenizer(), TEXT["hidden_size"]
        self.llm = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**TEXT, vocab_size=len(self.tokenizer)))
        self.vpm = Idefics2VisionTransformer(Idefics2VisionConfig(**TOWER))
        self.resampler = nn.ModuleDict({name: nn.LayerNorm(size, 1e-6) for name in ("ln_q", "ln_kv", "ln_post")})
        self.resampler["kv_proj"] = nn.Linear(TOWER["hidden_size"], size, bias=False)
        self.resampler["attn"] = nn.MultiheadAttention(size, size // 128)
        self.resampler.query = nn.Parameter(torch.empty(QUERIES, size))
        self.resampler.proj = nn.Parameter(torch.empty(size, size))
        self.eval()

    @classmethod
    def load(cls, folder):
        reference = cls()
        reference.load_state_dict(load_file(folder / "model.safetensors"))
        return reference

    def features(self, piece):
        resampler, quarter = self.resampler, TEXT["hidden_size"] // 4
        pixels = torch.tensor(np.array(piece)).permute(2, 0, 1) / 127.5 - 1
        x = resampler.ln_kv(resampler.kv_proj(self.vpm(pixels[None]).last_hidden_state[0]))
        rates = 10000 ** -(torch.arange(quarter) / quarter)
        cells = itertools.product(range(piece.height // PATCH), range(piece.width // PATCH))
        waves = [[(c * rates).sin(), (c * rates).cos(), (r * rates).sin(), (r * rates).cos()] for r, c in cells]
        keys = x + torch.stack([torch.cat(each) for each in waves])
        return resampler.ln_post(resampler.attn(resampler.ln_q(resampler.query), keys, x)[0]) @ resampler.proj

    @torch.no_grad()
    def check(self, result, images, tolerance=1e-3):
        """The prompt's tokens must be the reference's, the answer its greedy one, and the logprobs close to its."""
        text, pieces, blank = result.prompt, [], "<unk>" * QUERIES
        for index, image in enumerate(images):
            overview, grid = cut_up(image)
            slices = "\n".join(f"<slice>{blank}</slice>" * len(row) for row in grid)
            text = text.replace(MARKER, f"<image_id>{index}</image_id><image>{blank}</image>{slices}", 1)
            pieces += [overview, *itertools.chain(*grid)]
        prompt, sample = self.tokenizer.encode(text), result.outputs[0]
        assert result.prompt_token_ids == prompt
        embeddings = self.llm.model.embed_tokens(torch.tensor(prompt + sample.token_ids))
        if pieces:
            places = torch.tensor(prompt) == self.tokenizer.convert_tokens_to_ids("<unk>")
            embeddings[: len(prompt)][places] = torch.cat([self.features(piece) for piece in pieces])
        expected = self.llm(inputs_embeds=embeddings[None]).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert sample.token_ids == expected.argmax(-1).tolist()
        for row, line in zip(sample.logprobs, expected, strict=True):
            assert max(abs(entry.logprob - line[token]) for token, entry in row.items()) < tolerance


def cut_up(image, side=SIDE):
    """Return the overview, and the slices row by row."""

    def multiple(length, unit):
        return max(round(length / unit) * unit, unit)

    def fitted(width, height):
        new_height = int(side / math.sqrt(width / height))
        return multiple(int(new_height * (width / height)), PATCH), multiple(new_height, PATCH)

    overview = image.resize(fitted(*image.size), Image.Resampling.BICUBIC)
    wanted, best, least = min(math.ceil(image.width * image.height / side**2), 9), None, math.inf
    for count, columns in itertools.product((wanted - 1, wanted, wanted + 1), range(1, 10)):
        if wanted > 1 and 2 <= count <= 9 and count % columns == 0:
            error = abs(math.log(image.width / image.height) - math.log(columns / (count // columns)))
            best, least = ((columns, count // columns), error) if error < least else (best, least)
    if best is None:
        return overview, []
    columns, rows = best
    w, h = fitted(multiple(image.width, columns) / columns, multiple(image.height, rows) / rows)
    large = image.resize((w * columns, h * rows), Image.Resampling.BICUBIC)
    return overview, [[large.crop((c * w, r * h, c * w + w, r * h + h)) for c in range(columns)] for r in range(rows)]


def save_minicpmv(folder):
    torch.manual_seed(0)
    reference = Reference()
    with torch.no_grad():
        for name, parameter in reference.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_scale), 0.2 if parameter.ndim == 1 else parameter[0].numel() ** -0.5)
    reference.tokenizer.save_pretrained(folder)
    save_file(reference.state_dict(), folder / "model.safetensors", metadata={"format": "pt"})
    config = {
        "architectures": ["MiniCPMV"],
        "model_type": "minicpmv",
        "auto_map": {"AutoConfig": "configuration_minicpm.MiniCPMVConfig", "AutoModel": "modeling_minicpmv.MiniCPMV"},
        "version": 2.6,
        **TEXT,
        "vocab_size": len(reference.tokenizer),
        "eos_token_id": checkpoints.EOS,
        "max_position_embeddings": 512,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "query_num": QUERIES,
        "drop_vision_last_layer": False,
        "use_image_id": True,
        "slice_config": {"max_slice_nums": 9, "patch_size": PATCH, "scale_resolution": SIDE, "model_type": "minicpmv"},
        "vision_config": {**TOWER, "model_type": "siglip"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    auto_map = {"AutoTokenizer": ["tokenization_minicpmv_fast.MiniCPMVTokenizerFast", None]}
    checkpoints.edit_json(folder / "tokenizer_config.json", tokenizer_class="MiniCPMVTokenizerFast", auto_map=auto_map)
    return folder


def save_minicpmv_int4(folder):
    """Quantised by bitsandbytes where the real one is. Returns the reference, which holds what that decodes to."""
    from tests.support.quantised import quantise

    def chosen(module):
        return module.endswith(("_proj", "fc1", "fc2")) and not module.endswith(("out_proj", "kv_proj"))

    return Reference.load(quantise(save_minicpmv(folder), "bnb-nf4", chosen))


def picture(width, height, seed=0):
    """Patches of colour, which survive being resized as noise would not."""
    colours = np.random.default_rng(seed).integers(256, size=(5, 7, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BILINEAR)


def about(*images, question="what is it"):
    return {"prompt": f"see {f'{MARKER} and ' * len(images)}{question}", "multi_modal_data": {"image": list(images)}}
