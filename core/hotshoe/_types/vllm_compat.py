"""Every option of vLLM's that Hotshoe refuses or knows by another name.

A table of refused options gives, for each, the values at which it would do nothing. Those are accepted, as are None
and an empty list or dict; any other value is refused by name. To support an option, declare it and delete its row.
"""

from hotshoe._util.validation import Unsupported

# Engine and server options: keywords of `EngineArgs`, flags of `serve` and keys of its config file.
# One whose idle value is True or False is a switch, so its flag takes no value and has a `--no-` form.
ENGINE: Unsupported = {
    "allow_credentials": (False,),
    "allowed_local_media_path": (),
    "api_server_count": (1,),
    "chat_template_content_format": ("auto", "string"),
    "compilation_config": (),
    "config_format": ("auto", "hf"),
    "cpu_offload_gb": (0,),
    "disable_fastapi_docs": (True,),
    "disable_frontend_multiprocessing": (True,),
    "enable_expert_parallel": (False,),
    "enable_sleep_mode": (False,),
    "fully_sharded_loras": (False,),
    "guided_decoding_backend": ("auto", "guidance"),
    "kv_transfer_config": (),
    "logits_processors": (),
    "logprobs_mode": ("raw_logprobs",),
    "lora_dtype": ("auto",),
    "max_log_len": (),
    "max_seq_len_to_capture": (),
    "middleware": (),
    "model_impl": ("auto",),
    "num_scheduler_steps": (1,),
    "otlp_traces_endpoint": (),
    "pipeline_parallel_size": (1,),
    "response_role": ("assistant",),
    "skip_tokenizer_init": (False,),
    "ssl_ca_certs": (),
    "structured_outputs_config": (),
    "tokenizer_mode": ("auto",),
    "tool_parser_plugin": (),
    "use_v2_block_manager": (True,),
}
# The server has these. An engine in a program logs no requests or statistics, and its calls name adapters.
ENGINE_SERVING: Unsupported = {
    "disable_log_requests": (True,),
    "disable_log_stats": (True,),
    "enable_log_requests": (False,),
    "lora_modules": (),
}
SPECULATIVE_CONFIG: Unsupported = {
    "disable_by_batch_size": (),
    "max_model_len": (),
    "speculative_token_tree": (),
}

# Refused both in Python and over HTTP.
_ANY_REQUEST: Unsupported = {
    "mm_processor_kwargs": (),
}
_SAMPLING: Unsupported = {
    "best_of": (1,),
    "logits_processors": (),
    "logprob_token_ids": (),
    "use_beam_search": (False,),
}

# Keywords of the methods of `LLM` and `AsyncLLM`.
CALL: Unsupported = {
    **_ANY_REQUEST,
    "chat_template": (),
    "chat_template_content_format": ENGINE["chat_template_content_format"],
    "priority": (0,),  # of pooling in `LLM`, where there is no other call to go ahead of
    "trace_headers": (),
}
SAMPLING_PARAMS: Unsupported = {
    **_SAMPLING,
    "extra_args": (),
    # These are fields of an HTTP request, which have other names in Python.
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "response_format": (),
    "truncate_prompt_tokens": (),
}
STRUCTURED_OUTPUTS_PARAMS: Unsupported = {
    "backend": ENGINE["guided_decoding_backend"],
    "disable_additional_properties": (False,),
    "disable_fallback": (False, True),
    "structural_tag": (),
}
POOLING_PARAMS: Unsupported = {
    "normalize": (),
    "task": ("embed", "classify", "score", "token_classify"),
}

# Fields of HTTP requests, OpenAI's among them.
BODY: Unsupported = _ANY_REQUEST
# Fields of llama.cpp, Ollama and SGLang that would change the answer, and so must not be dropped as unknown.
_OTHER_SERVERS: Unsupported = {
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "ebnf": (),
    "format": ("",),
    "lora": (),
    "lora_path": (),
    "max_new_tokens": (),
    "min_new_tokens": (0,),
    "mirostat": (0,),
    "n_predict": (-1,),
    "n_probs": (0,),
    "regex": (),
    "repeat_penalty": (1,),
    "samplers": (),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1,),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
GENERATION_BODY: Unsupported = {
    **BODY,
    **_SAMPLING,
    **_OTHER_SERVERS,
    "guided_decoding_backend": ENGINE["guided_decoding_backend"],
    "guided_whitespace_pattern": (),
    "kv_transfer_params": (),
    "length_penalty": (1,),
    "repetition_detection": (),
    "structural_tag": (),
    "vllm_xargs": (),
}
_CHOICES_BODY: Unsupported = {
    **GENERATION_BODY,
    "max_output_tokens": (),
    "stop_sequences": (),
}
COMPLETION_BODY: Unsupported = {
    **_CHOICES_BODY,
    "prompt_embeds": (),
    "suffix": ("",),
}
CHAT_BODY: Unsupported = {
    **_CHOICES_BODY,
    "audio": (),
    "function_call": ("none",),
    "functions": (),
    "modalities": ("text",),
    "options": (),
    "prediction": (),
    "system": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_ONE_MESSAGE_BODY: Unsupported = {
    **GENERATION_BODY,
    **{f"guided_{kind}": () for kind in ("choice", "grammar", "json", "regex")},
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": (),
    "grammar": ("",),
    "json_schema": (),
    "max_completion_tokens": (),
    "n": (1,),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "response_format": (),
    "structured_outputs": (),
    "truncate_prompt_tokens": (),
}
RESPONSES_BODY: Unsupported = {
    **_ONE_MESSAGE_BODY,
    "background": (False,),
    "context_management": (),
    "conversation": (),
    "moderation": (),
    "prompt": (),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
}
MESSAGES_BODY: Unsupported = {
    **_ONE_MESSAGE_BODY,
    "compaction": (),
    "container": (),
    "mcp_servers": (),
    "thread": (),
}
COHERE_EMBED_BODY: Unsupported = {
    **BODY,
    "images": (),
    "inputs": (),
}
POOLING_BODY: Unsupported = {
    **BODY,
    "messages": (),
    "normalize": (),
}
POOLED_CHAT_BODY: Unsupported = {
    **BODY,
    "normalize": (),
}
PAIRS_BODY: Unsupported = {
    **POOLING_BODY,
    "chat_template_kwargs": (),
    "instruction": (),
    "max_chunks_per_doc": (),
    "rank_fields": (),
}

# Other names that work. A supported flag's other spellings are in its declaration.
DTYPE_NAMES = {"half": "float16", "float": "float32"}
GENERATION_CONFIG_NAMES = {"max_new_tokens": "max_tokens"}
REASONING_PARSERS = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47"), "think"),
    "gemma4": "gemma4",
    "mistral": "mistral",
    "openai_gptoss": "harmony",
}
SHORT_FLAGS = {"cc": "compilation_config"}

# Environment variables that have no effect, each with what to use instead.
VARIABLES = {
    "VLLM_CPU_KVCACHE_SPACE": "--kv-cache-memory-bytes",
    "VLLM_CPU_OMP_THREADS_BIND": "taskset or a cpuset",
    "VLLM_LOGGING_LEVEL": "--verbose",
    "VLLM_PLUGINS": "--device",
    "VLLM_TARGET_DEVICE": "HOTSHOE_DEVICE",
}
