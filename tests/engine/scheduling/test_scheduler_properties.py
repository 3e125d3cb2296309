"""Whatever the arrivals, drafts, pauses, aborts, faults and cache size, every request ends and every block comes back.

The simulated cache stores in each slot the whole prefix that was computed there, so a sequence that reads a
slot which is stale, shared by mistake or badly swapped is caught at once. So does each recurrent state.
"""

import bisect
from collections import Counter, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from hotshoe.engine.scheduling.block_pool import BlockPool
from hotshoe.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from hotshoe.engine.scheduling.sequence import TokenSequence
from hotshoe.engine.scheduling.share import Share
from hotshoe.engine.scheduling.window_blocks import WindowGroups
from hotshoe.plugin import SchedulingLimits

LIMITS = st.builds(
    SchedulingLimits,
    mixed_steps=st.booleans(),
    chunked_prefill=st.booleans(),
    prompts_per_step=st.sampled_from([None, 1, 2]),
    prompt_buckets=st.sampled_from([(), (4, 8), (16,)]),
    decode_blocks=st.sampled_from([None, 5]),
    prompt_blocks=st.sampled_from([None, 4]),
    overlaps_steps=st.booleans(),
    drafts_as_decodes=st.booleans(),
)


@st.composite
def configs(draw):
    step_tokens = draw(st.integers(1, 24))
    state_slots = draw(st.sampled_from([0, 0, 0, 2, 3, 6, 30]))
    groups = draw(st.integers(0, 2))
    return SchedulerConfig(
        windows=WindowGroups(groups, draw(st.integers(1, 7))),
        step_tokens=step_tokens,
        sequences=draw(st.integers(1, min(step_tokens, 8))),
        blocks=draw(st.integers(1, 16)) * (1 + groups),
        block_size=draw(st.integers(1, 4)),
        host_blocks=draw(st.sampled_from([0, 3, 40])),
        state_slots=state_slots,
        host_state_slots=draw(st.sampled_from([0, 1, 8])),
        prefix_caching=draw(st.booleans()),
        limits=draw(LIMITS),
    )


def next_token(prefix):
    return hash(tuple(prefix)) % 2


class Simulation:
    def __init__(self, config, rng):
        self.rng = rng
        self.drafts = rng.random() < 0.6
        self.config = config
        self.scheduler = Scheduler(config)
        self.cache, self.host = {}, {}
        self.states, self.host_states = {}, {}
        self.live, self.in_flight, self.last_samples = [], deque(), []
        self.steps_without_oldest = 0
        self.shares = [Share(rng.choice([0, 0, 0, 1]), rng.choice([1, 1, 20])) for _ in range(rng.choice([1, 1, 2, 9]))]
        self.calls = []
        self.capacity = bisect.bisect(range(1, 81), False, key=lambda length: not self.fits(length))

    def fits(self, length):
        config = self.config
        chunk = config.step_tokens if config.limits.chunked_prefill else length
        in_windows = config.windows.most_blocks(length, chunk, config.block_size)
        return -(-length // config.block_size) + in_windows <= config.blocks

    def arrive(self, rng):
        capacity = self.capacity
        # Mostly zeros, so that prompts often share a prefix.
        prompt = [int(rng.random() < 0.1) for _ in range(rng.randint(1, max(1, capacity // 2)))]
        limit = rng.randint(len(prompt), capacity)
        sequence = TokenSequence(prompt, limit, reuses_cache=rng.random() < 0.9, runs_ahead=rng.random() < 0.9)
        sequence.share = rng.choice(self.shares)
        if sequence.share not in self.calls:
            self.calls.append(sequence.share)
            self.steps_without_oldest = 0
        self.live.append(sequence)
        self.scheduler.add(sequence)

    def end(self, sequence, failed=False):
        self.live.remove(sequence)
        self.calls = [share for share in self.calls if any(each.share is share for each in self.live)]
        self.scheduler.remove(sequence, failed=failed)
        self.steps_without_oldest = 0
        if failed:
            assert not any(self.scheduler.pool.match([prefix]) for prefix in sequence.prefixes)

    def pause(self):
        """Have a sequence sit out a few steps, as a slow grammar would."""
        idle = [each for each in self.live if not each.awaited and len(each.tokens) > each.prompt_length]
        paused = self.scheduler.paused
        paused.update(self.rng.sample(idle, min(2, len(idle))))
        for _ in range(self.rng.randint(1, 5)):
            self.step()
        paused.clear()
        self.steps_without_oldest = 0

    def fault(self):
        for chunks, _ in self.in_flight:
            for chunk in chunks:
                chunk.sequence.suspect = True
        self.in_flight.clear()
        self.host.clear()
        self.states.clear()
        self.host_states.clear()
        self.scheduler.restart()
        self.steps_without_oldest = 0

    def step(self):
        depth = 2 if self.config.limits.overlaps_steps else 1
        while len(self.in_flight) < depth and (
            chunks := self.scheduler.schedule(in_flight=bool(self.in_flight), drafts=self.drafts)
        ):
            self.check_limits(chunks)
            assert self.scheduler.paused.isdisjoint(chunk.sequence for chunk in chunks)
            self.in_flight.append((chunks, self.execute(chunks)))
        self.check_accounts()
        assert self.in_flight or self.scheduler.paused or not self.live
        if self.in_flight:
            self.update(*self.in_flight.popleft())

    def execute(self, chunks):
        size = self.config.block_size
        for swap in self.scheduler.take_swaps():
            if swap.of_state:
                (slot,), (host_slot,) = swap.blocks, swap.host_blocks
                if swap.to_host:
                    self.host_states[host_slot] = self.states[slot]
                else:
                    self.states[slot] = self.host_states[host_slot]
                continue
            for block, host_block in zip(swap.blocks, swap.host_blocks, strict=True):
                for offset in range(size):
                    if swap.to_host:
                        self.host[host_block, offset] = self.cache.get((block, offset))
                    else:
                        self.cache[block, offset] = self.host[host_block, offset]
        samples = []
        for chunk in chunks:
            sequence, blocks = chunk.sequence, chunk.sequence.blocks
            known = sequence.tokens[: chunk.end]
            if len(known) < chunk.end:
                assert sequence.runs_ahead
                known.append(self.last_samples[chunk.carried_sample])
            known += chunk.draft
            for position in range(chunk.start, len(known)):
                assert blocks[position // size] not in self.scheduler.pool._prefix_of
                self.cache[blocks[position // size], position % size] = known[: position + 1]
            for position in range(len(known)):
                assert self.cache[blocks[position // size], position % size] == known[: position + 1]
            for group in range(self.config.windows.groups):
                self.use_window(chunk, known, group)
            if self.config.state_slots:
                self.carry_state(chunk, known, chunks)
            if chunk.sample is not None:
                assert chunk.sample == len(samples)
                samples += [next_token(known[:end]) for end in range(chunk.end, len(known) + 1)]
        self.last_samples = samples
        return samples

    def use_window(self, chunk, known, group):
        size, (groups, window) = self.config.block_size, self.config.windows
        table = chunk.sequence.window_blocks[group::groups]
        for position in range(max(0, chunk.start + 1 - window), len(known)):
            slot = (table[position // size], position % size)
            if position >= chunk.start:
                assert slot[0] not in self.scheduler.pool._prefix_of
                self.cache[slot] = (group, known[: position + 1])
            assert self.cache[slot] == (group, known[: position + 1])

    def carry_state(self, chunk, known, chunks):
        assert (self.states[chunk.state_source] if chunk.state_source else []) == known[: chunk.start]
        others = [other for other in chunks if other is not chunk]
        used_by_others = {slot for other in others for slot in (other.state_source, *other.state_targets.values())}
        for length, slot in chunk.state_targets.items():
            assert chunk.start < length <= len(known)
            assert 0 < slot <= self.config.state_slots
            assert slot not in used_by_others
            assert slot not in self.scheduler.states.pool._prefix_of
            self.states[slot] = known[:length]

    def update(self, chunks, samples):
        oldest = min(self.live, key=lambda each: (each.share.priority, self.calls.index(each.share)), default=None)
        advanced = not self.live or bool(self.scheduler.paused) or oldest in [chunk.sequence for chunk in chunks]
        # Another call may be computing its prefix.
        advanced |= len(self.calls) > 1 and not oldest.blocks and self.scheduler._awaits_prefix(oldest)
        self.steps_without_oldest = 0 if advanced else self.steps_without_oldest + 1
        assert self.steps_without_oldest <= (2 + self.config.limits.overlaps_steps) * min(2, len(self.shares))
        for chunk in chunks:
            sequence = chunk.sequence
            if chunk.sample is not None and sequence in self.live:
                self.scheduler.confirm(chunk)
                assert samples[chunk.sample] == next_token(sequence.tokens)
                if len(sequence.tokens) < sequence.max_length:
                    sequence.tokens.append(samples[chunk.sample])
                for line, drafted in enumerate(chunk.draft, chunk.sample + 1):
                    if drafted != sequence.tokens[-1]:
                        break
                    self.scheduler.accept(sequence)
                    assert samples[line] == next_token(sequence.tokens)
                    sequence.tokens.append(samples[line])
                if self.drafts:
                    sequence.draft = self.rng.choices([0, 1], k=self.rng.choice([0, 0, 1, 6]))
                assert len(sequence.tokens) <= sequence.max_length
                if len(sequence.tokens) == sequence.max_length:
                    self.end(sequence)

    def check_limits(self, chunks):
        config, limits = self.config, self.config.limits
        prompts = [
            chunk
            for chunk in chunks
            if chunk.start < chunk.sequence.prompt_length or chunk.end - chunk.start > 1 or chunk.sample is None
        ]
        cost = len(chunks) - len(prompts) + sum(limits.prompt_cost(chunk.end - chunk.start) for chunk in prompts)
        drafted = sum(len(chunk.draft) for chunk in chunks)
        assert cost + drafted <= config.step_tokens or len(chunks) + drafted == 1
        assert len(chunks) + drafted * limits.splits_drafts <= config.sequences
        assert len(prompts) <= (limits.prompts_per_step or len(prompts))
        assert len(chunks) == 1 or not any(chunk.sequence.suspect for chunk in chunks)
        if limits.chunked_prefill:
            assert sum(chunk.end - chunk.start for chunk in chunks) <= config.step_tokens
        else:
            assert all(chunk.sample is not None for chunk in chunks)
        ends = [chunk.end + i for chunk in chunks if chunk not in prompts for i in range(1 + len(chunk.draft))]
        decodes = [-(-end // config.block_size) for end in ends]
        assert len(decodes) <= 1 or sum(decodes) <= (limits.decode_blocks or sum(decodes))
        read = sum(-(-chunk.end // config.block_size) for chunk in prompts)
        assert len(prompts) <= 1 or read <= (limits.prompt_blocks or read)
        if not limits.mixed_steps:
            assert len(prompts) in (0, len(chunks))

    def check_accounts(self):
        for pool, name in ((self.scheduler.pool, "blocks"), (self.scheduler.host_pool, "host_blocks")):
            held = Counter(block for sequence in self.live for block in getattr(sequence, name))
            if name == "blocks":
                for each in self.live:
                    held.update(each.window_blocks[each.window_start * self.config.windows.groups :])
            assert held == pool._references
            assert len(held) + pool.available == pool.size
            assert all(0 <= block < pool.size for block in held)
        running = self.scheduler._running
        assert self.scheduler._unpublished == {each for each in running if each.published < len(each.prefixes)}


@settings(max_examples=1000)
@given(configs(), st.randoms(use_true_random=True))
def test_every_request_ends_and_every_block_comes_back(config, rng):
    simulation = Simulation(config, rng)
    for event in rng.choices(["arrive", "step", "abort", "fail", "fault", "pause"], [10, 27, 1, 1, 0.5, 1], k=50):
        if event == "arrive":
            simulation.arrive(rng)
        elif event in ("abort", "fail") and simulation.live:
            simulation.end(rng.choice(simulation.live), failed=event == "fail")
        else:
            getattr(simulation, event if event in ("fault", "pause") else "step")()
    for _ in range(20_000):
        if simulation.live or simulation.in_flight:
            simulation.step()
    assert not simulation.live
    assert not simulation.scheduler.busy
    assert simulation.scheduler.pool.available == config.blocks
    assert simulation.scheduler.host_pool.available == config.host_blocks
    if states := simulation.scheduler.states:
        assert (states.pool.available, states.host_pool.available) == (config.state_slots, config.host_state_slots)


def test_the_pool_reuses_touched_memory_before_new_and_evicts_the_stalest_prefix_from_its_end():
    pool = BlockPool(5)
    old, recent, plain = pool.take(2), pool.take(1), pool.take(1)
    for block, prefix in zip(old + recent, (b"a", b"ab", b"c"), strict=True):
        pool.publish(block, prefix)
    for blocks in (old, recent, plain):
        pool.release(blocks)
    assert pool.take(3) == [*plain, 4, old[1]]
    assert (pool.match([b"a", b"ab"]), pool.match([b"c"])) == (old[:1], recent)
    assert pool.take(2, shared=recent) is None


def test_admitting_a_prompt_does_not_look_at_sequences_that_only_decode():
    scheduler = Scheduler(
        SchedulerConfig(step_tokens=64, sequences=8, blocks=64, block_size=2, limits=SchedulingLimits())
    )
    scheduler.add(decoding := TokenSequence([1] * 5, 20))
    scheduler.confirm(*scheduler.schedule())
    decoding.tokens.append(1)
    del decoding.published, decoding.prefixes
    for _ in range(2):
        scheduler.add(TokenSequence([2] * 5, 20))
    scheduler.schedule()
    assert scheduler.counts == (2, 1)  # the second of the twins waits for the first one's blocks


def recurrent_scheduler():
    config = SchedulerConfig(
        step_tokens=256, sequences=8, blocks=256, block_size=4, state_slots=6, limits=SchedulingLimits()
    )
    return Scheduler(config)


def run_together(scheduler, prompts, new_tokens=1):
    """Return how many tokens each prompt found cached."""
    sequences = [TokenSequence(prompt, len(prompt) + new_tokens) for prompt in prompts]
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.busy:
        for chunk in scheduler.schedule():
            scheduler.confirm(chunk)
            chunk.sequence.tokens.append(7)
            if len(chunk.sequence.tokens) == chunk.sequence.max_length:
                scheduler.remove(chunk.sequence)
    return [sequence.cached_tokens for sequence in sequences]


def test_a_next_turn_resumes_from_the_end_of_the_reply_or_from_near_the_end_of_the_prompt():
    scheduler = recurrent_scheduler()
    prompt = list(range(100, 141))
    run_together(scheduler, [prompt], new_tokens=60)  # fifteen blocks, and only six slots
    assert run_together(scheduler, [prompt + [7] * 60 + [1, 2]]) == [100]
    assert run_together(scheduler, [[*prompt[:-3], 1, 2, 3, 4]]) == [32]


def test_a_shared_prefix_gets_a_saved_state_once_a_second_prompt_has_shown_where_it_ends():
    system = list(range(100, 122))
    assert run_together(recurrent_scheduler(), [system + [user] * 20 for user in range(4)]) == [0, 0, 20, 20]


def test_a_short_prompt_does_not_wait_for_the_state_that_another_calls_long_one_will_save():
    scheduler = recurrent_scheduler()
    system = list(range(100, 122))
    run_together(scheduler, [system + [1] * 20])
    for length in (600, 20):
        sequence = TokenSequence(system + [length] * length, 700)
        sequence.share = Share()
        scheduler.add(sequence)
        scheduler.schedule()
    assert scheduler.counts == (2, 0)
