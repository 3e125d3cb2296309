"""Tiny checkpoints in the files of real ones. Those predate today's `save_pretrained`, so they are written by hand."""

import io
import json

import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

from tests.support import checkpoints, families

EXPLOSIVE = "raise SystemExit('a checkpoint ran its code')"
QUERY_PROMPT = "Instruct: Given a web search query, retrieve relevant passages that answer the query\nQuery: "


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_shards(folder, tensors, *, pickled=False):
    stem, extension = ("pytorch_model", "bin") if pickled else ("model", "safetensors")
    files = {name: f"{stem}-0000{1 + (i >= len(tensors) // 2)}-of-00002.{extension}" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        shard = {name: tensors[name] for name in tensors if files[name] == file}
        torch.save(shard, folder / file) if pickled else save_file(shard, folder / file, {"format": "pt"})
    write_json(folder / f"{stem}.{extension}.index.json", {"metadata": {}, "weight_map": files})


def write_byte_pairs(folder, specials):
    """vocab.json and merges.txt, with no tokenizer.json. Returns the vocabulary."""
    merges = [("Ġ", "t"), ("Ġt", "h"), ("Ġth", "e"), ("a", "t"), ("c", "at"), ("Ġ", "cat")]
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    write_json(folder / "vocab.json", vocabulary)
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges), "utf-8")
    return vocabulary


def write_qwen_tokenizer(folder, settings, *, appends_eos=False):
    """A Qwen2 tokenizer that names a class of its own, whose code must not run."""
    vocabulary = write_byte_pairs(folder, ["<|endoftext|>"])
    merges = [tuple(line.split()) for line in (folder / "merges.txt").read_text("utf-8").splitlines()[1:]]
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=merges, add_eos_token=appends_eos)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    specials = {"bos_token": None, "eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>", "unk_token": None}
    write_json(folder / "tokenizer_config.json", {**specials, **settings})
    (folder / f"{settings['auto_map']['AutoTokenizer'][1].partition('.')[0]}.py").write_text(EXPLOSIVE)


def random_tensors(folder, name, **fields):
    """Returns the tensors of a tiny model, and leaves the folder empty."""
    families.save(folder, name, **fields)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for file in folder.iterdir():
        file.unlink()
    return tensors


_SIZES = dict(hidden_size=48, intermediate_size=72, num_hidden_layers=2, num_attention_heads=4, hidden_act="silu")


def save_olmo2(folder):
    """Like allenai/OLMo-2-0425-1B: two shards, and more embedding rows than tokens."""
    sizes = dict(_SIZES, num_key_value_heads=4, vocab_size=320, max_position_embeddings=4096)
    write_shards(folder, random_tensors(folder, "olmo2", **sizes))
    rest = dict(rope_theta=500000, rope_scaling=None, rms_norm_eps=1e-6, attention_bias=False, torch_dtype="float32")
    names = dict(architectures=["Olmo2ForCausalLM"], model_type="olmo2", eos_token_id=2, pad_token_id=0)
    write_json(folder / "config.json", {**names, **sizes, **rest, "tie_word_embeddings": False})
    checkpoints.byte_level_tokenizer().save_pretrained(folder)
    return folder


def save_gte_qwen2(folder, *, tokenizer_appends_eos=False):
    """Like Alibaba-NLP/gte-Qwen2-7B-instruct: named as a decoder, with its own code, and bidirectional."""
    sizes = dict(_SIZES, num_key_value_heads=2, vocab_size=272, max_position_embeddings=512)
    write_shards(folder, random_tensors(folder, "qwen2", **sizes))
    names = dict(architectures=["Qwen2ForCausalLM"], model_type="qwen2", bos_token_id=0, eos_token_id=0)
    window = dict(sliding_window=4, use_sliding_window=False, max_window_layers=0)
    own_code = {"AutoModel": "modeling_qwen.Qwen2Model", "AutoModelForCausalLM": "modeling_qwen.Qwen2ForCausalLM"}
    rest = dict(is_causal=False, rope_theta=1e6, rms_norm_eps=1e-6, torch_dtype="float32", auto_map=own_code)
    write_json(folder / "config.json", {**names, **sizes, **window, **rest})
    (folder / "modeling_qwen.py").write_text(EXPLOSIVE)

    classes = ["tokenization_qwen.Qwen2Tokenizer", "tokenization_qwen.Qwen2TokenizerFast"]
    settings = {"tokenizer_class": "Qwen2Tokenizer", "add_eos_token": True, "auto_map": {"AutoTokenizer": classes}}
    write_qwen_tokenizer(folder, settings, appends_eos=tokenizer_appends_eos)

    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    modes = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 48, **modes, "include_prompt": True})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": QUERY_PROMPT}})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 128, "do_lower_case": False})
    return folder


def save_vicuna(folder):
    """Like lmsys/vicuna-7b-v1.3: pickled float16 shards, few config keys, and only a sentencepiece model."""
    sizes = dict(_SIZES, vocab_size=300, max_position_embeddings=2048)
    tensors = {k: v.half() for k, v in random_tensors(folder, "llama", **sizes, num_key_value_heads=4).items()}
    tensors |= {f"model.layers.{i}.self_attn.rotary_emb.inv_freq": torch.rand(6) for i in range(2)}
    write_shards(folder, tensors, pickled=True)
    names = dict(architectures=["LlamaForCausalLM"], model_type="llama", bos_token_id=1, eos_token_id=2, pad_token_id=0)
    rest = dict(rms_norm_eps=1e-6, tie_word_embeddings=False, torch_dtype="float16", transformers_version="4.28.1")
    write_json(folder / "config.json", {**names, **sizes, **rest})

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(checkpoints.WORDS)] * 3),
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    specials = _old_special_tokens(bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    settings = dict(add_bos_token=True, add_eos_token=False, model_max_length=2048, pad_token=None, sp_model_kwargs={})
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", **settings, **specials})
    write_json(folder / "special_tokens_map.json", {"pad_token": "<unk>"})
    return folder


def save_opt(folder, prefix="model."):
    """Like facebook/opt-125m: one pickle that repeats the tied head, and a tokenizer that starts with </s>."""
    sizes = dict(hidden_size=48, word_embed_proj_dim=48, ffn_dim=72, num_hidden_layers=2, num_attention_heads=4)
    sizes |= dict(vocab_size=272, max_position_embeddings=2048)
    tensors = {prefix + k.removeprefix("model."): v.half() for k, v in random_tensors(folder, "opt", **sizes).items()}
    tensors["lm_head.weight"] = tensors[f"{prefix}decoder.embed_tokens.weight"]
    torch.save(tensors, folder / "pytorch_model.bin")
    names = dict(architectures=["OPTForCausalLM"], model_type="opt", bos_token_id=2, eos_token_id=2, pad_token_id=1)
    rest = dict(activation_function="relu", do_layer_norm_before=True, prefix="</s>", torch_dtype="float16")
    write_json(folder / "config.json", {**names, **sizes, **rest})
    write_byte_pairs(folder, ["<s>", "<pad>", "</s>", "<unk>"])
    specials = _old_special_tokens(bos_token="</s>", eos_token="</s>", unk_token="</s>", pad_token="<pad>")
    write_json(folder / "tokenizer_config.json", {"add_bos_token": True, "add_prefix_space": False, **specials})
    return folder


def _old_special_tokens(**tokens):
    flags = {"__type": "AddedToken", "lstrip": False, "rstrip": False, "normalized": True, "single_word": False}
    return {role: {**flags, "content": content} for role, content in tokens.items()}
