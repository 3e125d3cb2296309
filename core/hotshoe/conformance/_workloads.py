"""The fixed workloads that every speed figure refers to."""

import random
from dataclasses import dataclass
from typing import NamedTuple


class Job(NamedTuple):
    prompt: list[int]
    new_tokens: int


@dataclass(frozen=True)
class Workload:
    """Each client sends its next request as soon as its last is answered. Decoding is greedy and ignores EOS."""

    name: str
    requests: int
    clients: int
    prompt_tokens: tuple[int, int]
    new_tokens: tuple[int, int]
    counts_prompts: bool = False

    def jobs(self, round_number: int) -> list[Job]:
        """Lengths are the same in every round. Tokens are not, so no prefix cache can help."""
        sizes, tokens = random.Random(0), random.Random(f"{self.name}/{round_number}")
        shapes = [(sizes.randint(*self.prompt_tokens), sizes.randint(*self.new_tokens)) for _ in range(self.requests)]
        return [Job(tokens.choices(range(300, 30000), k=length), new_tokens) for length, new_tokens in shapes]

    def counted_tokens(self, jobs: list[Job]) -> int:
        return sum(len(job.prompt) if self.counts_prompts else job.new_tokens for job in jobs)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", requests=2, clients=1, prompt_tokens=(32, 32), new_tokens=(128, 128)),
        Workload("prefill", requests=2, clients=1, prompt_tokens=(1024, 1024), new_tokens=(1, 1), counts_prompts=True),
        Workload("serve", requests=32, clients=16, prompt_tokens=(32, 256), new_tokens=(32, 128)),
    )
}
