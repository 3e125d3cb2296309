"""What `hotshoe serve` makes of its flags, its config file and its environment."""

import socket

import pytest

from hotshoe import ConfigurationError
from hotshoe.server.http import sockets
from hotshoe.server.settings import ServerSettings


def test_vllms_spellings(serve):
    _, (model,) = serve("M -tp 8 --enable-prefix-caching --max-model-len 16384 --max-num-batched-tokens 16384")
    engine = model.engine
    assert (engine.tensor_parallel_size, engine.max_model_len, engine.max_num_batched_tokens) == (8, 16384, 16384)

    server, (model,) = serve(
        "--model M --served_model_name a b --api-key=k1 --api-key k2 k3 --port 1 -pp 1 -dp=1 --no-enable-lora "
        "--use-v2-block-manager --kv-cache-dtype auto --disable-log-requests --no-enable_prefix_caching -q int8 "
        "--max-model-len -1 --hf-overrides.rope_scaling.factor 2 --hf-overrides.rope_scaling.type=linear --seed 0 "
        '--override-generation-config {"max_new_tokens":5} --device-memory-utilization 0.5'
    )
    engine = model.engine
    assert (server.api_key, server.port, model.served_model_name) == (["k1", "k2", "k3"], 1, ["a", "b"])
    assert (engine.enable_prefix_caching, engine.max_model_len, engine.seed) == (False, None, 0)
    assert (engine.quantization, engine.gpu_memory_utilization) == ("int8", 0.5)
    assert engine.hf_overrides == {"rope_scaling": {"factor": 2, "type": "linear"}}
    assert model.override_generation_config == {"max_tokens": 5}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("M -pp 2", "pipeline_parallel_size=2 is not supported"),
        ("M -dp 0", "data_parallel_size must be"),
        ("M --enable-sleep-mode", "--enable-sleep-mode is not supported"),
        ("M --lora-modules a=b", "--lora-modules needs --enable-lora"),
        ("M --enable-lora --lora-modules b", "lora_modules takes NAME=PATH"),
        ("M --cpu-offload-gb=4", "--cpu-offload-gb 4 is not supported"),
        ("M --allowed-local-media-path /", "--allowed-local-media-path / is not supported"),
        ("M --compilation-config.level 3", "--compilation-config"),
        ("M --enable-dbo", "--enable-dbo"),
        ("M --task reward", "task must be one of"),
        ("M --tool-call-parser unheard_of", "hermes, qwen3_coder"),
        ("M --port 70000", "port must be"),
        ("M --api-key=", "an API key is empty"),
        ("M --ssl-certfile nowhere", "ssl_certfile must be a file"),
        (f"M --ssl-certfile {__file__}", "not a certificate"),
        ('M --override-generation-config {"temperature":9}', "override_generation_config: temperature"),
        ("M --model N", "use --config for several"),
        ("", "give a MODEL"),
    ],
)
def test_what_we_lack_is_refused_by_name(serve, line, message):
    assert message in serve(line)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flat_file_as_for_vllm(serve, encoding):
    text = (
        "model: M\r\nport: '9'\r\nhost: ::1\r\nmax-model-len: 4K\r\ntensor_parallel_size: 2\r\napi-key: 123\r\n"
        "no-enable-prefix-caching: true\r\nenable-lora: false\r\nhf-overrides: {a: 1}\r\ndtype:\r\n"
    )
    server, (model,) = serve("-tp 4", text.encode(encoding))
    engine = model.engine
    assert (server.port, server.host, server.api_key) == (9, "::1", ["123"])
    assert (engine.max_model_len, engine.tensor_parallel_size, engine.enable_prefix_caching) == (4096, 4, False)
    assert (engine.hf_overrides, engine.dtype) == ({"a": 1}, "auto")
    assert serve("N", text)[1][0].engine.model == "N"


@pytest.mark.parametrize("typed", ["0123456", "1.10", "0x1F", "1_000", "12:30", "+5", "no", "2024-13-01", "1.e+3", "="])
def test_a_text_option_is_the_text_as_typed(serve, typed):
    text = f"api-key: {typed}\nmodels:\n- model: {typed}\n  revision: {typed}\n  served-model-name: [a, {typed}]"
    server, (model,) = serve("", text)
    assert (server.api_key, model.served_model_name) == ([typed], ["a", typed])
    assert (model.engine.model, model.engine.revision) == (typed, typed)


def test_a_leading_zero_does_not_make_a_number_octal(serve):
    server, (model,) = serve("M", "port: 01000\nseed: 0x10\nhf-overrides: {a: [010, 0.5, yes]}\nhf-token: true")
    assert (server.port, model.engine.seed, model.engine.hf_token) == (1000, 16, True)
    assert model.engine.hf_overrides == {"a": [10, 0.5, True]}


def test_the_length_may_be_auto(serve):
    assert serve("M --max-model-len auto", "max-model-len: 4K")[1][0].engine.max_model_len is None


def test_an_entry_wins_over_flags_and_those_over_the_top_of_the_file(serve):
    text = "dtype: float16\nseed: 1\nmodels:\n- A\n- {model: B, device: cpu, served-model-name: [b, c]}"
    _, models = serve("--device other --seed 2", text)
    assert [(m.served_model_name, m.engine.device, m.engine.seed, m.engine.dtype) for m in models] == [
        (["A"], "other", 2, "float16"),
        (["b", "c"], "cpu", 2, "float16"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: [", "not valid YAML"),
        ("- a", "must map flags to values"),
        ("model: M\nmax-modl-len: 5", "did you mean 'max_model_len'"),
        ("model: M\nport: many", "port: "),
        ("model: M\nport: 1\nport: 2", "port is given twice"),
        ("model: M\ntrust-remote-code: 'false'", "must be true or false"),
        ("model: M\nenable-sleep-mode: true", "--enable-sleep-mode is not supported"),
        ("model: M\nrevision: {a}", "put it in quotes"),
        ("model: M\napi-key:", "api-key: it is empty"),
        ("model: M\napi-key: []", "api-key: it is empty"),
        ("models: []", "at least one model"),
        ("models: [{device: cpu}]", "model 1: it needs a `model`"),
        ("models: [A, {model: B, port: 1}]", "model 2: port is for the whole server"),
        ("models: [A, A]", "two models are named 'A'"),
        ("model: M\nmodels: [A]", "belongs in each of its entries"),
    ],
)
def test_a_bad_file_says_where(serve, text, message):
    assert message in serve("", text)


def test_the_environment(serve, monkeypatch):
    monkeypatch.setenv("HOTSHOE_PORT", "tcp://injected-by-kubernetes")
    monkeypatch.setenv("VLLM_API_KEY", "old")
    assert (serve("M")[0].api_key, serve("M")[0].port) == (["old"], 8000)
    monkeypatch.setenv("HOTSHOE_API_KEY", "new")
    assert (serve("M")[0].api_key, serve("M --api-key flag")[0].api_key) == (["new"], ["flag"])
    monkeypatch.setenv("HOTSHOE_API_KEY", "")
    assert "an API key is empty" in serve("M")


def test_only_a_kubernetes_pod_listens_everywhere(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert sockets.default_host()[0] == "127.0.0.1"
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set")
    host, note = sockets.default_host()
    assert (host, "Kubernetes" in note) == ("", True)


def test_an_address_in_use_is_refused_and_a_dead_socket_is_replaced(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigurationError, match="already in use"):
        sockets.listen(ServerSettings(host="127.0.0.1", port=taken.getsockname()[1]))
    monkeypatch.chdir(tmp_path)
    settings = ServerSettings(uds="socket")
    with sockets.listen(settings), pytest.raises(ConfigurationError, match="already in use"):
        sockets.listen(settings)
    with sockets.listen(settings) as again:
        assert again.getsockname() == "socket"
