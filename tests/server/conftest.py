from contextlib import contextmanager

import pytest
import transformers
import yaml

from tests.server.agent import save_agent
from tests.server.process import Server
from tests.support import checkpoints, minicpmv, replies

HERMES_REPLY = [
    "Let me look.\n<tool",
    '_call>\n{"name": "weather", ',
    '"arguments": {"city": "Zürich }"}}',
    '\n</tool_call>\n<tool_call>\n{"name": "time"',
    ', "arguments": {}}\n</tool_call>',
]
THINKER_REPLY = [
    "[THINK]",
    "Or [TOOL_CALLS]time{}?",
    "[/THINK]",
    "[TOOL_CALLS]",
    "weather",
    "[ARGS]",
    '{"city": "Oslo"}',
]
EMBEDDERS_TEMPLATE = "[CLS] {% for m in messages %}{{ m.content }} [SEP] {% endfor %}{{ 'a' if add_generation_prompt }}"
LLAMA_REPLY = ['{"name": "weather", "param', 'eters": {"city": "Oslo"}}']


def save_parrot(folder, pieces, template_hint):
    template = f"{{# {template_hint} #}}{{{{ tools | tojson }}}}{checkpoints.CHAT_TEMPLATE}"
    return replies.save_parrot(folder, pieces, template)


@pytest.fixture(scope="session")
def folders(tmp_path_factory, tiny_llama, tiny_gpt2, tiny_bert):
    new, head = tmp_path_factory.mktemp, transformers.BertForSequenceClassification
    two_ends = checkpoints.save_llama(new("spaced"), tokenizer=checkpoints.sentencepiece_style_tokenizer())
    checkpoints.edit_json(two_ends / "generation_config.json", eos_token_id=[2, 9], temperature=0.0, max_new_tokens=7)
    markers = [piece for piece in THINKER_REPLY if piece.startswith("[")]
    thinker = replies.save_parrot(
        new("thinker"), THINKER_REPLY, f"{{# {markers} #}}{checkpoints.CHAT_TEMPLATE}", markers
    )
    return {
        "llama": tiny_llama,
        "spaced": two_ends,
        "gpt2": tiny_gpt2,
        "hermes": save_parrot(new("hermes"), HERMES_REPLY, "<tool_call>"),
        "llama3": save_parrot(new("llama3"), LLAMA_REPLY, 'ipython "parameters"'),
        "agent": save_agent(new("agent")),
        "thinker": thinker,
        "splitter": thinker,
        "embedder": tiny_bert,
        "reranker": checkpoints.save_bert(new("reranker"), head, num_labels=1),
        "classifier": checkpoints.save_bert(new("classifier"), head, id2label=dict(enumerate(["bad", "fair", "good"]))),
        "tagger": checkpoints.save_bert(new("tagger"), transformers.BertForTokenClassification, num_labels=3),
        "seeing": minicpmv.save_minicpmv(new("seeing")),
        "slow": checkpoints.save_llama(new("slow"), max_position_embeddings=16384),
    }


@pytest.fixture(scope="session")
def server(tmp_path_factory, folders):
    """Every kind of model on one port, behind a key."""
    options = {
        "llama": {"served-model-name": ["llama", 'odd "name"\n'], "enable-prompt-tokens-details": True},
        "spaced": {"trust-request-chat-template": True, "max-num-batched-tokens": 7},
        "splitter": {"reasoning-parser": "mistral"},
        "gpt2": {"num-gpu-blocks-override": 50},
        "embedder": {"override-pooler-config": {"pooling_type": "MEAN"}, "chat-template": EMBEDDERS_TEMPLATE},
        "slow": {"device": "faulty", "max-num-seqs": 4, "max-num-queued-reqs": 8, "max-num-queued-tokens": 600},
    }
    models = [
        {"model": str(path), "served-model-name": name, **options.get(name, {})} for name, path in folders.items()
    ]
    models.append({"model": str(folders["slow"]), "served-model-name": "fast", "max-buffered-tokens": 500})
    shared = {"device": "cpu", "dtype": "float32", "additional-config": None, "allowed-media-domains": "127.0.0.1"}
    for model in models:
        model.setdefault("additional-config", {} if "device" in model else {"threads": 1})
    folder = tmp_path_factory.mktemp("server")
    (folder / "config.yaml").write_text(yaml.safe_dump({**shared, "max-body-bytes": "4MiB", "models": models}))
    flags = ["--config", folder / "config.yaml", "--api-key", "first", "second", "--enable-request-id-headers"]
    with Server(folder, *flags, "--allowed-origins", '["http://page.test"]', key="second") as started:
        yield started.ready()
        assert not started.log.partition("Traceback")[2][:4000]


@pytest.fixture
def holding_steps(server):
    """While this is entered, the model `slow` stays in its current step."""

    @contextmanager
    def hold():
        (server.folder / "hold-steps").touch()
        try:
            yield
        finally:
            (server.folder / "hold-steps").unlink()

    return hold
