"""Print a reply as it is generated."""

import asyncio

from hotshoe import AsyncLLM, RequestOutputKind, SamplingParams


async def main() -> None:
    params = SamplingParams(temperature=0, max_tokens=60, output_kind=RequestOutputKind.DELTA)
    async with AsyncLLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
        async for update in llm.chat([{"role": "user", "content": "What is the capital of Italy?"}], params):
            print(update.outputs[0].text, end="", flush=True)
    print()


asyncio.run(main())
