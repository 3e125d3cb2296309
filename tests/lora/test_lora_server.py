"""Adapters as models of a real server."""

import pytest

from hotshoe import ConfigurationError, EngineArgs
from hotshoe.server.serving.registry import Models
from hotshoe.server.settings import ModelSettings, ServerSettings
from tests.server.process import Server, refusal
from tests.support.adapters import PROMPTS, generate


@pytest.mark.slow
def test_adapters_are_served_loaded_and_unloaded_by_name(tmp_path, tiny_llama, llama, llm):
    first, second, third = (request.lora_path for request in llama.requests[:3])
    expected = [result.outputs[0].token_ids for result in generate(llm, llama.requests, PROMPTS[:1] * 4, 8)]
    assert len(set(map(tuple, expected))) == 4
    flags = ["--device", "cpu", "--dtype", "float32", "--additional-config", '{"threads": 1}', "--enable-lora"]
    flags += ["--served-model-name", "base", "--lora-modules", f"one={first}", f'{{"name": "two", "path": "{second}"}}']
    with Server(tmp_path, tiny_llama, *flags, environment={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}) as server:
        body = {"prompt": PROMPTS[0]["prompt_token_ids"], "max_tokens": 8, "temperature": 0, "ignore_eos": True}

        def tokens(model):
            reply = server.ask("/v1/completions", model=model, return_token_ids=True, **body)
            assert reply["model"] == model
            return reply["choices"][0]["token_ids"]

        def change(verb, name, **fields):
            return server.post(f"/v1/{verb}_lora_adapter", lora_name=name, **fields)

        cards = server.ready().http.get("/v1/models").json()["data"]
        assert [(card["id"], card["parent"]) for card in cards] == [("base", None), ("one", "base"), ("two", "base")]
        assert cards[1]["root"] == first
        assert [tokens(name) for name in ("one", "two", "base")] == [*expected[:2], expected[3]]
        chats = [
            server.client.chat.completions.create(
                model=name, messages=[{"role": "user", "content": "the cat"}], max_tokens=8, temperature=0
            )
            for name in ("one", "base")
        ]
        assert chats[0].model == "one"
        assert chats[0].choices[0].message.content != chats[1].choices[0].message.content

        assert change("load", "three", lora_path=third).status_code == 200
        assert tokens("three") == expected[2]
        assert "loaded already" in refusal(change("load", "one", lora_path=third))["message"]
        assert "another model" in refusal(change("load", "base", lora_path=third))["message"]
        broken = refusal(change("load", "one", lora_path=str(tiny_llama), load_inplace=True))
        assert "has no adapter_config.json" in broken["message"]
        assert tokens("one") == expected[0]
        assert change("load", "one", lora_path=third, load_inplace=True).status_code == 200
        assert tokens("one") == expected[2]

        stream = server.events("/v1/completions", model="two", return_token_ids=True, **body | {"max_tokens": 300})
        received = next(stream)["choices"][0]["token_ids"]
        assert change("unload", "two").status_code == 200
        received += [token for event in stream for token in event["choices"][0]["token_ids"]]
        assert (received[:8], len(received)) == (expected[1], 300)
        refusal(server.post("/v1/completions", model="two", **body), 404)
        refusal(change("unload", "two"), 404)
        assert "Traceback" not in server.log


def test_an_adapter_needs_a_name_of_its_own():
    settings = ModelSettings(engine=EngineArgs("m", enable_lora=True), lora_modules=["m=folder"])
    with pytest.raises(ConfigurationError, match="'m' of lora_modules needs a name of its own"):
        Models([settings], ServerSettings())
