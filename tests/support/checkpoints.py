"""Tiny random checkpoints, saved by transformers itself. Norms and biases are random too, so none can be dropped."""

import json
import string

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
BOS, EOS = 1, 2
WORDS = ["the", "cat", "sat", "on", "mat", "and", "dog", "ran", "to", "it", "in", "a", "ing", "ed", "er"]


def sentencepiece_style_tokenizer():
    """Like Llama 2's: it adds BOS, marks spaces, drops the first space, and falls back to bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_lowercase]
    pieces += [f"▁{word}" for word in WORDS]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=CHAT_TEMPLATE
    )


def byte_level_tokenizer():
    """Like GPT-2's, with a few merges that end in the middle of a character."""
    merges = [("Ġ", "t"), ("Ġt", "h"), ("Ġth", "e"), ("a", "t"), ("c", "at"), ("Ġ", "cat"), ("Ġ", "í"), ("ð", "Ł")]
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(m) for m in merges)]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=CHAT_TEMPLATE
    )


def save_llama(folder, head=transformers.LlamaForCausalLM, tokenizer=None, **fields):
    tokenizer = tokenizer or byte_level_tokenizer()
    sizes = dict(hidden_size=42, intermediate_size=70, num_hidden_layers=2, max_position_embeddings=512)
    heads = dict(num_attention_heads=6, num_key_value_heads=2, head_dim=12)
    ids = dict(vocab_size=len(tokenizer), bos_token_id=BOS, eos_token_id=EOS)
    return _save(folder, head, transformers.LlamaConfig(**{**sizes, **heads, **ids, **fields}), tokenizer)


def save_gpt2(folder, head=transformers.GPT2LMHeadModel, **fields):
    tokenizer = byte_level_tokenizer()
    sizes = dict(n_embd=36, n_head=4, n_layer=2, n_positions=1024, vocab_size=len(tokenizer))
    return _save(
        folder, head, transformers.GPT2Config(**sizes, bos_token_id=BOS, eos_token_id=EOS, **fields), tokenizer
    )


def save_bert(folder, head=transformers.BertModel, **fields):
    letters = [*string.ascii_letters, ":"]
    pieces = dict.fromkeys(
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters, *(f"##{c}" for c in letters)]
    )
    tokenizer = transformers.BertTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, do_lower_case=False)
    sizes = dict(hidden_size=36, intermediate_size=50, num_hidden_layers=2, num_attention_heads=3)
    config = transformers.BertConfig(**sizes, vocab_size=len(pieces), max_position_embeddings=64, **fields)
    return _save(folder, head, config, tokenizer)


def _save(folder, head, config, tokenizer):
    torch.manual_seed(0)
    model = head(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(mean=float(is_scale), std=0.2)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def edit_json(path, **fields):
    path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **fields}))


def poison(folder, token_id):
    """Make one token's embedding overflow float32 in the first norm, though every stored value is finite."""

    def change(tensors):
        name = next(name for name in tensors if name.endswith(("wte.weight", "word_embeddings.weight")))
        tensors[name][token_id] = 3e38
        tensors[name][token_id, ::3] = -3e38

    edit_tensors(folder, change)
