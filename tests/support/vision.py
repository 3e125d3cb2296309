"""Tiny random checkpoints of the families that take images, with processors and templates shaped like the real ones."""

import importlib
import json
import sys
from unittest import mock

import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tests.support import checkpoints, tiny
from tests.support.reference import greedy

VOCABULARY = 320
_TOWER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
_QWEN_TOWER = dict(hidden_size=32, intermediate_size=48, depth=3, num_heads=2, out_hidden_size=64, patch_size=4)
_QWEN_TOKENS = dict(
    image_token="<|image_pad|>",
    video_token="<|video_pad|>",
    vision_start_token="<|vision_start|>",
    vision_end_token="<|vision_end|>",
)
_QWEN = dict(
    tokens=_QWEN_TOKENS,
    in_template="<|vision_start|><|image_pad|><|vision_end|>",
    images=dict(image_processor_type="Qwen2VLImageProcessor", patch_size=4, min_pixels=64, max_pixels=64 * 40),
)
_GEMMA_TOKENS = dict(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
FAMILIES = {
    "gemma3": dict(
        tower=dict(_TOWER, image_size=32, patch_size=4, vision_use_head=False),
        config=dict(mm_tokens_per_image=16),
        tokens=_GEMMA_TOKENS,
        in_template="<start_of_image>",
        images=dict(image_processor_type="Gemma3ImageProcessor", size={"height": 32, "width": 32}),
        processor=dict(processor_class="Gemma3Processor", image_seq_length=16),
    ),
    "gemma4": dict(
        tower=dict(_TOWER, num_key_value_heads=2, head_dim=16, patch_size=2, position_embedding_size=128),
        text=dict(use_bidirectional_attention="vision"),
        tokens=dict(_GEMMA_TOKENS, audio_token="<audio>", boa_token="<start_of_audio>", eoa_token="<end_of_audio>"),
        in_template="<image_soft_token>",
        images=dict(image_processor_type="Gemma4ImageProcessor", patch_size=2, max_soft_tokens=70),
        processor=dict(processor_class="Gemma4Processor"),
    ),
    "qwen2_5_vl": dict(
        _QWEN,
        tower=dict(_QWEN_TOWER, window_size=16, fullatt_block_indexes=[1]),
        processor=dict(processor_class="Qwen2_5_VLProcessor"),
    ),
    "qwen3_vl": dict(
        _QWEN,
        tower=dict(_QWEN_TOWER, num_position_embeddings=36, deepstack_visual_indexes=[0, 1]),
        processor=dict(processor_class="Qwen3VLProcessor"),
    ),
    "qwen3_5": dict(
        _QWEN, tower=dict(_QWEN_TOWER, num_position_embeddings=36), processor=dict(processor_class="Qwen3VLProcessor")
    ),
    "mistral3": dict(
        tower=dict(_TOWER, model_type="pixtral", head_dim=16, image_size=48, patch_size=4),
        tokens=dict(image_token="[IMG]", image_break_token="[IMG_BREAK]", image_end_token="[IMG_END]"),
        in_template="[IMG]",
        images=dict(image_processor_type="PixtralImageProcessor", patch_size=4, size={"longest_edge": 48}),
        processor=dict(processor_class="PixtralProcessor", patch_size=4, spatial_merge_size=2),
    ),
    "llava": dict(
        tower=dict(_TOWER, model_type="clip_vision_model", image_size=24, patch_size=4),
        tokens=dict(image_token="<image>"),
        in_template="<image>\n",
        images=dict(image_processor_type="CLIPImageProcessor", size={"shortest_edge": 24}, crop_size=24),
        processor=dict(
            processor_class="LlavaProcessor",
            patch_size=4,
            num_additional_image_tokens=1,
            vision_feature_select_strategy="default",
        ),
    ),
    "idefics3": dict(
        tower=dict(_TOWER, image_size=16, patch_size=4),
        tokens=dict(
            image_token="<image>", fake="<fake_token_around_image>", end="<end_of_utterance>", all="<global-img>"
        )
        | {f"at_{row}_{column}": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)},
        in_template="<image>",
        images=dict(
            image_processor_type="Idefics3ImageProcessor",
            size={"longest_edge": 32},
            max_image_size={"longest_edge": 16},
        ),
        processor=dict(processor_class="Idefics3Processor", image_seq_len=4),
    ),
    # Two that no code or page names, since the mechanism should not need to know a family.
    "llava_next": dict(
        tower=dict(_TOWER, model_type="clip_vision_model", image_size=12, patch_size=4),
        config=dict(image_grid_pinpoints=[[12, 24], [24, 12]]),
        tokens=dict(image_token="<image>"),
        in_template="<image>",
        images=dict(
            image_processor_type="LlavaNextImageProcessor",
            size={"shortest_edge": 12},
            crop_size=12,
            image_grid_pinpoints=[[12, 24], [24, 12]],
        ),
        processor=dict(
            processor_class="LlavaNextProcessor",
            patch_size=4,
            num_additional_image_tokens=1,
            vision_feature_select_strategy="default",
        ),
    ),
    "qwen2_vl": dict(
        _QWEN,
        tower=dict(embed_dim=32, hidden_size=64, depth=2, num_heads=2, patch_size=4),
        processor=dict(processor_class="Qwen2VLProcessor"),
    ),
}
# Like SmolVLM's and LLaVA's, it loses any text that is not in a list of parts.
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{% for part in m.content %}"
    "{% if part.type == 'image' %}{{ 'IMAGE' }}{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{{ '\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


class Reference:
    """A checkpoint in `folder`, and transformers' own processor and model for it."""

    def __init__(self, folder, model_type):
        family = FAMILIES[model_type]
        tokenizer = checkpoints.byte_level_tokenizer()
        tokenizer.chat_template = None
        tokenizer.save_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=family["tokens"])
        tokenizer.save_pretrained(folder)
        files = {
            "preprocessor_config.json": family["images"],
            "processor_config.json": family["processor"],
            "chat_template.json": {"chat_template": _TEMPLATE.replace("IMAGE", family["in_template"])},
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))

        config = _config(model_type, tokenizer)
        torch.manual_seed(0)
        self.model = tiny.model_class(config)._from_config(config, dtype=torch.float32, attn_implementation="eager")
        for name, tensor in self.model.eval().state_dict().items():
            if tensor.is_floating_point() and tensor.isfinite().all():
                tensor.normal_(mean=float(tensor.ndim <= 1 and "bias" not in name), std=0.15)
        self.model.save_pretrained(folder)
        self.folder = folder
        self.processor = _processor(folder, family, tokenizer)
        self.processor.chat_template = files["chat_template.json"]["chat_template"]

    @torch.no_grad()
    def largest_error(self, messages, result):
        """Compares the prompt, and each token's log-probability at each position that the result has them for."""
        images = [part["image_pil"] for each in messages for part in each["content"] if "image_pil" in part]
        theirs = [{**each, "content": [_their_part(part) for part in each["content"]]} for each in messages]
        text = self.processor.apply_chat_template(theirs, add_generation_prompt=True)
        inputs = self.processor(text=text, images=images or None, add_special_tokens=False, return_tensors="pt")
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        del inputs["attention_mask"]
        errors = []
        for sample in result.outputs:
            longer = dict(inputs, input_ids=torch.tensor([result.prompt_token_ids + sample.token_ids]))
            for name in {"token_type_ids", "mm_token_type_ids"} & longer.keys():
                longer[name] = torch.nn.functional.pad(longer[name], (0, len(sample.token_ids)))
            if hasattr(self.model.base_model, "rope_deltas"):
                self.model.base_model.rope_deltas = None  # or it remembers the last prompt's images
            expected = self.model(**longer, use_cache=False).logits[0, :-1].log_softmax(-1)
            rows = [*(result.prompt_logprobs or [None])[1:], *sample.logprobs]
            found = torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in rows])
            errors.append((found - expected[-len(rows) :]).abs().max())
        return float(max(errors))


def ask(*parts):
    """A conversation of one message, of texts and PIL images."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image_pil", "image_pil": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def every_logprob(**fields):
    """The reply keeps to plain tokens, since transformers would take a placeholder in it for an image."""
    plain = {"logprobs": VOCABULARY, "prompt_logprobs": VOCABULARY, "allowed_token_ids": list(range(3, 250))}
    return greedy(**{"max_tokens": 4, **plain, **fields})


def load(folder, **options):
    """Steps are small, so that images are cut into chunks, but for Gemma 4's, which must run whole."""
    is_gemma4 = "gemma4" in (folder / "config.json").read_text()
    small = {"max_num_batched_tokens": 72 if is_gemma4 else 24, "max_model_len": 256, "max_logprobs": VOCABULARY}
    return tiny.load(folder, **{**small, **options})


def _their_part(part):
    return {"type": "image"} if "image_pil" in part else part


def _config(model_type, tokenizer):
    family = FAMILIES[model_type]
    text = dict(family.get("text", {}), vocab_size=VOCABULARY)
    if model_type == "gemma4":
        text["vocab_size_per_layer_input"] = VOCABULARY
    small = tiny.config(model_type, **text)
    ids = {
        f"{name}_id": tokenizer.convert_tokens_to_ids(token)
        for name, token in family["tokens"].items()
        if hasattr(small, f"{name}_id")
    }
    config = type(small)(text_config=small.text_config, vision_config=dict(family["tower"]), **family.get("config", {}))
    config.update(ids)
    return config


def _processor(folder, family, tokenizer):
    """Builds it without its parts for video and audio, which need torchvision."""
    settings = dict(family["processor"])
    name = settings.pop("processor_class")
    kind = _pixtral_processor() if name == "PixtralProcessor" else getattr(transformers, name)
    parts = dict.fromkeys(kind.get_attributes())
    parts.update(tokenizer=tokenizer, image_processor=AutoImageProcessor.from_pretrained(folder, backend="pil"))
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(**parts, **settings)


def _pixtral_processor():
    """Its module wants one function from a module that needs torchvision, and the one for Pillow has it too."""
    package = "transformers.models.pixtral"
    on_pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    with mock.patch.dict(sys.modules, {f"{package}.image_processing_pixtral": on_pillow}):
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
