"""Agent frameworks run a tool loop on their defaults, given only the server's address and key."""

import asyncio

import pytest

from tests.server.agent import ANSWER

pytestmark = pytest.mark.slow


@pytest.fixture
def weather(server, monkeypatch):
    """A tool that remembers its calls, in an environment that points every client at the server."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    monkeypatch.setenv("ANTHROPIC_API_KEY", server.key)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")

    def weather(city: str) -> str:
        """Look up the weather."""
        weather.cities.append(city)
        return "sunny"

    weather.cities = []
    return weather


def test_openai_agents(weather):
    import agents

    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="a", model="agent", instructions="be brief", tools=[agents.function_tool(weather)])

    async def run():
        whole = await agents.Runner.run(agent, "hi")
        streamed = agents.Runner.run_streamed(agent, [*whole.to_input_list(), {"role": "user", "content": "again"}])
        async for _ in streamed.stream_events():
            pass
        return whole.final_output, streamed.final_output

    assert asyncio.run(run()) == (ANSWER, ANSWER)
    assert weather.cities == ["Zürich"] * 2


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_pydantic_ai(weather, provider):
    import pydantic_ai

    agent = pydantic_ai.Agent(f"{provider}:agent", instructions="be brief", tools=[weather])

    async def run():
        whole = await agent.run("hi")
        async with agent.run_stream("again", message_history=whole.all_messages()) as streamed:
            return whole.output, await streamed.get_output()

    assert asyncio.run(run()) == (ANSWER, ANSWER)
    assert weather.cities == ["Zürich"] * 2
