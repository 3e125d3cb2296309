"""Starting, failing and stopping, each in a server of its own. The device `faulty` is simulated."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from tests.server import faulty
from tests.server.process import PATIENCE, Server, eventually, refusal

pytestmark = pytest.mark.slow

COMPLETE = "/v1/completions"
ENDLESS = {"prompt": "the", "ignore_eos": True, "max_tokens": 16000}


def statuses(server, query=""):
    return tuple(server.http.get(route + query).status_code for route in ("/health", "/ready"))


def test_an_embedding_model_as_first_reported(tmp_path, tiny_bert):
    with Server(tmp_path, tiny_bert, "--task", "embedding", "--trust-remote-code", "--disable-log-requests") as server:
        assert "--host" in server.ready().log
        for name in ("nearly/the-name", "another"):  # with a bearer token that nobody asked for
            reply = server.client.embeddings.create(model=name, input="the cat")
            assert (reply.model, len(reply.data[0].embedding)) == (str(tiny_bert), 36)
        assert server.log.count("answers to any name") == 1
        server.ask("/v1/embeddings", **{"input": "a", "model": "\nerror: forged", "\nerror: forged": 1, "dimension": 1})
        assert "unknown field 'dimension' (did you mean 'dimensions'?)" in server.log
        assert "\nerror: forged" not in server.log
        (address,) = {each.laddr.ip for each in psutil.Process(server.process.pid).net_connections()}
        assert address == "127.0.0.1"
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0


def test_the_port_opens_before_loading_and_sigterm_drains(tmp_path, folders):
    (tmp_path / "hold-loading").touch()
    flags = ["--device", "faulty", "--served-model-name", "m", "--shutdown-timeout", "600", "--enable-log-requests"]
    with Server(tmp_path, folders["slow"], *flags, key="k", environment={"HOTSHOE_API_KEY": "k"}) as server:
        assert statuses(server) == (200, 503)
        assert "still loading" in refusal(server.post(COMPLETE, prompt="the"), 503)["message"]
        assert server.http.get("/version", headers={"Authorization": ""}).status_code == 401
        (tmp_path / "hold-loading").unlink()
        assert statuses(server.ready()) == (200, 200)

        (tmp_path / "hold-steps").touch()
        with ThreadPoolExecutor(2) as clients:
            short = clients.submit(server.ask, COMPLETE, **ENDLESS | {"prompt": "two\nlines", "max_tokens": 20})
            endless = clients.submit(list, server.events(COMPLETE, **ENDLESS))
            eventually(lambda: server.log.count("info: request ") == 2)
            assert r"two\nlines" in server.log
            server.process.send_signal(signal.SIGTERM)
            eventually(lambda: statuses(server) == (200, 503))
            assert "shutting down" in refusal(server.post(COMPLETE, prompt="the"), 503)["message"]
            assert server.post(COMPLETE, prompt="the").headers["connection"] == "close"
            (tmp_path / "hold-steps").unlink()
            assert short.result()["usage"]["completion_tokens"] == 20
            assert not endless.done()
            server.process.send_signal(signal.SIGTERM)
            assert endless.result()[-1]["error"]["message"] == "the server has shut down"
        assert server.process.wait(PATIENCE) == 0


def test_models_fail_one_by_one_and_every_client_hears_of_it(tmp_path, folders):
    models = [
        {"model": str(tmp_path), "served-model-name": "broken"},
        {"served-model-name": "lost"},
        {"served-model-name": "stalled", "step-timeout": faulty.STEP_TIMEOUT},
    ]
    entries = [{"model": str(folders["slow"]), "device": "faulty", **each} for each in models]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"models": entries}))
    with Server(tmp_path, "--config", tmp_path / "config.yaml") as server, ThreadPoolExecutor(1) as clients:
        assert "no config.json" in refusal(server.ready().post(COMPLETE, model="broken", prompt="a"), 503)["message"]
        # The two share a device of 256 MiB, and a block of theirs takes 3 KiB.
        one, other = map(int, re.findall(r'num_gpu_blocks="(\d+)"', server.http.get("/metrics").text))
        assert abs(one - other) <= 1
        assert 0.5 * 2**28 < (one + other) * 3072 < 0.92 * 2**28

        server.ask(COMPLETE, model="stalled", prompt=faulty.COMPILES, max_tokens=1)
        for name, prompt, reason in [
            ("lost", faulty.LOSES_THE_DEVICE, "off the bus"),
            ("stalled", faulty.STALLS, "stalled"),
        ]:
            assert statuses(server) == statuses(server, f"?model={name}") == (200, 200)
            stream = server.events(COMPLETE, model=name, **ENDLESS)
            next(stream)
            waiting = clients.submit(server.post, COMPLETE, model=name, **ENDLESS)
            eventually(lambda name=name: server.metric("vllm:num_requests_running", name) == 2)
            assert reason in refusal(server.post(COMPLETE, model=name, prompt=prompt), 503)["message"]
            assert reason in refusal(waiting.result(), 503)["message"]
            assert reason in list(stream)[-1]["error"]["message"]
            assert reason in refusal(server.post(COMPLETE, model=name, prompt="later"), 503)["message"]
            assert statuses(server, f"?model={name}") == (503, 503)
            assert server.metric("hotshoe:model_up", name) == 0
        assert statuses(server) == (503, 503)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0


def test_a_request_gets_until_the_shutdown_timeout(tmp_path, folders):
    with Server(
        tmp_path, folders["slow"], "--device", "faulty", "--shutdown-timeout", "0.5", "--root-path", "/a"
    ) as server:
        stream = server.ready().events(f"/a{COMPLETE}", **ENDLESS)
        next(stream)
        server.process.send_signal(signal.SIGINT)
        assert list(stream)[-1]["error"]["code"] == 503
        assert server.process.wait(PATIENCE) == 130


def test_a_model_that_cannot_load_ends_the_server(tmp_path):
    with Server(tmp_path, tmp_path, "--device", "nowhere") as server:
        assert server.process.wait(PATIENCE) == 1
        assert server.log.splitlines()[-1].startswith("error: the device 'nowhere' is not available")


def test_a_signal_does_not_wait_for_loading(tmp_path, tiny_llama):
    (tmp_path / "hold-loading").touch()
    with Server(tmp_path, tiny_llama, "--device", "faulty") as server:
        assert statuses(server) == (200, 503)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0
