"""A real `hotshoe serve` process on loopback, and ways to talk to it."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 180


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Server:
    """It has the simulated device `faulty`. Constructing one waits for the port, and `ready` for the models."""

    def __init__(self, folder, *arguments, key=None, environment=None):
        self.folder, self.key = folder, key
        info = folder / "site" / "hotshoe_faulty-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: hotshoe-faulty\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("[hotshoe]\nfaulty = tests.server.faulty_entry_point\n")
        ours = {"PYTHONPATH": os.pathsep.join([str(info.parent), str(Path(__file__).parents[2])]), "GATES": str(folder)}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("KUBERNETES") and "API_KEY" not in k}
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "hotshoe", "serve", *map(str, arguments), "--port", "0"],
                stdout=log,
                stderr=log,
                env=inherited | ours | (environment or {}),
            )
        self.port = int(self.wait_for_log(r"listening at http://127.0.0.1:(\d+)")[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=self.headers, timeout=PATIENCE, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "any", max_retries=0, timeout=PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.client.close()
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def wait_for_log(self, pattern):
        def found():
            ended, match = self.process.poll() is not None, re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return eventually(found)

    def ready(self):
        self.wait_for_log("info: ready")
        return self

    def post(self, route, **body):
        return self.http.post(route, json=body)

    def ask(self, route, **body):
        reply = self.post(route, **body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def events(self, route, **body):
        """Yield a stream's events as they come."""
        with self.http.stream("POST", route, json={**body, "stream": True}) as reply:
            assert reply.status_code == 200, reply.read()
            for line in reply.iter_lines():
                if line and line != "data: [DONE]" and not line.startswith("event: "):
                    yield json.loads(line.removeprefix("data: "))

    def send(self, route, *, receive_buffer=None, **body):
        """Send a request and read nothing. Closing the socket hangs up."""
        connection, data = socket.socket(), json.dumps(body).encode()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST {route} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {self.key}\r\nConnection: close\r\n"
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection

    def metric(self, name, model, **labels):
        lines = [line for line in self.http.get("/metrics").text.splitlines() if line.startswith(name)]
        (value,) = (
            sample.value
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if sample.name == name and {"model_name": model, **labels}.items() <= sample.labels.items()
        )
        return value

    def wait_until_idle(self, model):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        eventually(lambda: not any(self.metric(f"vllm:{name}", model) for name in gauges))


def refusal(reply, status=400):
    """Check the shape of an error, and return it."""
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert (list(error), error["code"]) == (["message", "type", "param", "code"], status)
    return error
