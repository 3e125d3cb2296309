"""Hotshoe as a contestant, through its public API with the default dtype."""

import asyncio
import json
import sys

from benchmarks.contestant import Job, serve
from hotshoe import AsyncLLM, RequestOutputKind, SamplingParams

CACHE_BYTES = 256 << 20


async def generate(llm: AsyncLLM, jobs: list[Job], clients: int) -> list[list[int]]:
    free_clients = asyncio.Semaphore(clients)

    async def complete(job: Job) -> list[int]:
        prompt, new_tokens = job
        params = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, output_kind=RequestOutputKind.FINAL_ONLY
        )
        async with free_clients:
            (result,) = [each async for each in llm.generate({"prompt_token_ids": prompt}, params)]
        return result.outputs[0].token_ids

    return await asyncio.gather(*map(complete, jobs))


def main(model: str, options: str) -> None:
    llm = AsyncLLM(model, device="cpu", kv_cache_memory_bytes=CACHE_BYTES, additional_config=json.loads(options))
    serve(lambda jobs, clients: asyncio.run(generate(llm, jobs, clients)))


if __name__ == "__main__":
    main(*sys.argv[1:])
