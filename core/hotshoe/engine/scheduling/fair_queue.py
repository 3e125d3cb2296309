"""The policy that shares seats, KV cache blocks and steps between calls. With one call it is first come, first served.

docs/limits.md states the rules for users.
"""

import bisect
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import Generic, Protocol, TypeVar

from hotshoe._util.arithmetic import ceil_div
from hotshoe.engine.scheduling.sequence import SequenceT, TokenSequence
from hotshoe.engine.scheduling.share import Share
from hotshoe.plugin import SchedulingLimits

# A call may take up to this many seats from calls that hold more. Further ones it gets as they fall free.
_CLAIMED_SEATS = 8
# Beside a small call, a large one still decodes this many sequences in a step, or more where tokens are cheap.
_LEAST_DECODES = 16
# How many calls without a seat are looked at in a step, so that a long queue costs no time.
_LOOKAHEAD = 64
# Work is small if it takes at most this part of a step's token budget.
_SMALL_PART = 0.25
# A call is brief if it is one short prompt, and asks for at most this many tokens.
_BRIEF_TOKENS = 64
# A sequence lends its seat to a brief call only if it may have this many times as far to go.
_LENDERS_LENGTH = 4


class _Member(Protocol):
    share: Share


MemberT = TypeVar("MemberT", bound=_Member)


class _Call(Generic[MemberT]):
    """One share's members on one engine, each list oldest first."""

    def __init__(self, share: Share, arrival: int) -> None:
        self.share = share
        self.place = (share.priority, arrival)
        self.running: dict[MemberT, None] = {}
        self.waiting: OrderedDict[MemberT, None] = OrderedDict()

    @property
    def load(self) -> float:
        return (len(self.running) + len(self.waiting)) * self.share.weight


class FairQueue(Generic[MemberT]):
    """Records who waits and who runs, call by call. Its length and its items are those who wait."""

    def __init__(self) -> None:
        self._calls: dict[Share, _Call[MemberT]] = {}
        self._line: list[_Call[MemberT]] = []
        """By priority, and then by age. The first is called the oldest."""
        self._arrivals = 0
        self._waiting_count = 0

    def __len__(self) -> int:
        return self._waiting_count

    def __iter__(self) -> Iterator[MemberT]:
        return (member for call in self._line for member in call.waiting)

    @property
    def contended(self) -> bool:
        return len(self._line) > 1

    def add(self, member: MemberT) -> None:
        if member.share not in self._calls:
            self._arrivals += 1
            call = self._calls[member.share] = _Call(member.share, self._arrivals)
            bisect.insort(self._line, call, key=lambda each: each.place)
        self._calls[member.share].waiting[member] = None
        self._waiting_count += 1

    def seat(self, member: MemberT) -> None:
        call = self._calls[member.share]
        call.running[member] = call.waiting.pop(member)
        self._waiting_count -= 1

    def unseat(self, member: MemberT) -> None:
        """Have a running member wait again, ahead of the rest of its call."""
        call = self._calls[member.share]
        call.waiting[member] = call.running.pop(member)
        call.waiting.move_to_end(member, last=False)
        self._waiting_count += 1

    def remove(self, member: MemberT) -> None:
        call = self._calls.get(member.share)
        if call is None:
            return
        call.running.pop(member, None)
        if member in call.waiting:
            del call.waiting[member]
            self._waiting_count -= 1
        if not call.running and not call.waiting:
            del self._calls[member.share]
            self._line.remove(call)

    def _calls_that_wait(self, seatless: int = _LOOKAHEAD) -> Iterator[_Call[MemberT]]:
        """Go along the line until that many calls without a seat have been met."""
        for call in self._line:
            if call.waiting:
                yield call
                seatless -= not call.running
                if not seatless:
                    return


class PoolingQueue(FairQueue[MemberT]):
    """Orders the inputs of pooling steps: calls with the fewest go first, but the oldest never misses two steps."""

    def __init__(self, step_inputs: int, step_tokens: int) -> None:
        super().__init__()
        self._step_inputs = step_inputs
        self.small_tokens = _SMALL_PART * step_tokens
        self._oldest_missed_a_step = False

    def turns(self) -> list[OrderedDict[MemberT, None]]:
        """Return the calls' waiting inputs, in the order in which the next step takes them."""
        calls = list(self._calls_that_wait(self._step_inputs + _LOOKAHEAD))
        first = 1 if self._oldest_missed_a_step else 0
        calls[first:] = sorted(calls[first:], key=lambda call: (call.share.priority, len(call.waiting)))
        return [call.waiting for call in calls]

    def start_step(self, members: list[MemberT]) -> None:
        oldest = next(self._calls_that_wait())
        self._oldest_missed_a_step = next(iter(oldest.waiting)) not in members
        for member in members:
            self.seat(member)


class GenerationQueue(FairQueue[SequenceT]):
    """Says who is admitted next, who gives way, and who runs in a step."""

    def __init__(self, seats: int, step_tokens: int, limits: SchedulingLimits, *, lends_seats: bool) -> None:
        """`lends_seats` is for where preemption costs little, since the prefix cache keeps what was computed."""
        super().__init__()
        self._lent_seats = min(_CLAIMED_SEATS, ceil_div(seats, _CLAIMED_SEATS)) if lends_seats else 0
        self._brief: OrderedDict[Share, SequenceT] = OrderedDict()
        """The brief calls, oldest first."""
        self._seats = seats
        self._short_prompt = _SMALL_PART * step_tokens
        self._least_decodes = max(_LEAST_DECODES, 4 * limits.cheap_tokens)
        self._order: dict[SequenceT, None] | None = None
        self._allowances: dict[_Call[SequenceT], int] = {}
        """How many sequences may run in this step, for each call that is being held back."""
        self._overtaken: tuple[SequenceT, int] | None = None
        """The long prompt that short ones last went ahead of, and how far it had come."""

    def add(self, member: SequenceT) -> None:
        is_first = member.share not in self._calls
        super().add(member)
        if is_first and not self._is_long(member) and _tokens_left(member) <= _BRIEF_TOKENS:
            self._brief[member.share] = member
        else:
            self._brief.pop(member.share, None)

    def seat(self, member: SequenceT) -> None:
        super().seat(member)
        self._order = None

    def unseat(self, member: SequenceT) -> None:
        super().unseat(member)
        self._order = None

    def remove(self, member: SequenceT) -> None:
        super().remove(member)
        if member.share not in self._calls:
            self._brief.pop(member.share, None)
        self._order = None
        if not self.contended:
            self._allowances = {}
        if self._overtaken and self._overtaken[0] is member:
            self._overtaken = None

    def running_in_order(self) -> dict[SequenceT, None]:
        """Return every call's first sequence, then every call's second, and so on. The last gives way first."""
        if self._order is None:
            places = {
                sequence: (call.share.priority, rank, call.place)
                for call in self._line
                for rank, sequence in enumerate(call.running)
            }
            self._order = dict.fromkeys(sorted(places, key=places.__getitem__))
        return self._order

    def next_in_line(self) -> SequenceT | None:
        """Return who gets a free seat: the next sequence of the call that holds fewest, unless that is held back."""
        calls = [
            call for call in self._calls_that_wait(1) if len(call.running) < self._allowances.get(call, self._seats)
        ]
        return next(iter(min(calls, key=_need).waiting)) if calls else None

    def claimants(self) -> list[SequenceT]:
        """List the sequences that may be admitted ahead of the step, so that they need not wait for a larger call."""
        calls = [call for call in self._calls_that_wait() if len(call.running) < _CLAIMED_SEATS]
        if not calls:
            return []
        running = self.running_in_order()
        free_seats = self._seats - len(running)
        takes_long_prompt = not any(self._is_long(sequence) for sequence in running)
        claimants = []
        for call in sorted(calls, key=_need):
            sequence = next(iter(call.waiting))
            if not self._is_long(sequence) or (call is self._line[0] and not call.running):
                claimants.append(sequence)
            elif takes_long_prompt:
                claimants.append(sequence)
                takes_long_prompt = False
            elif len(claimants) >= free_seats - 1:  # nobody may overtake it for the last seat
                break
            else:
                free_seats -= 1
        return claimants

    def may_claim(self, sequence: SequenceT, blocked: list[SequenceT]) -> bool:
        """Say whether a claimant may go on, after earlier ones have preempted others or have found no room."""
        call = self._calls[sequence.share]
        if sequence is not next(iter(call.waiting)):
            return False
        if not blocked:
            return True
        has_spare_seat = len(self.running_in_order()) + len(blocked) < self._seats
        is_peer = sequence.share.priority == blocked[0].share.priority
        return has_spare_seat and is_peer and not call.running and not self._is_long(sequence)

    def borrowers(self) -> list[SequenceT]:
        """List the brief calls that may go ahead of the queue. They hold a few seats at most, so others still run."""
        running = self.running_in_order()
        priority = self._line[0].share.priority
        oldest = islice(self._brief.values(), self._lent_seats)
        return [each for each in oldest if each not in running and each.share.priority == priority]

    def lender_for(self, sequence: SequenceT) -> SequenceT | None:
        """Return the youngest sequence that has begun a far longer reply, unless it is the oldest call's."""
        least = _LENDERS_LENGTH * _tokens_left(sequence)
        for other in reversed(self.running_in_order()):
            is_decoding = other.computed + 1 >= len(other.tokens) > other.prompt_length
            if is_decoding and _tokens_left(other) >= least and other.share is not self._line[0].share:
                return other
        return None

    def victim_for(self, sequence: SequenceT) -> SequenceT | None:
        """Return who must give up a seat and its blocks for a claimant, if anyone must."""
        running = self.running_in_order()
        if not running:
            return None
        victim = next(reversed(running))
        call = self._calls[sequence.share]
        other = self._calls[victim.share]
        if call.running and len(running) < self._seats:  # only a call's first sequence takes blocks from others
            return None
        if call.share.priority != other.share.priority:
            return victim if call.share.priority < other.share.priority else None
        oldest_is_out = call is self._line[0] and not call.running
        return victim if oldest_is_out or len(other.running) > len(call.running) + 1 else None

    def lineup(self) -> list[SequenceT]:
        """Return the running sequences that may be in the next step, in the order in which they get its budget."""
        decodes = []
        prompts = []
        for sequence in self.running_in_order():
            if sequence.computed + 1 < len(sequence.tokens) or sequence.computed < sequence.prompt_length:
                prompts.append(sequence)
            else:
                decodes.append(sequence)
        self._allowances = self._held_back()
        if self._allowances:
            sitting_out = {each for call, most in self._allowances.items() for each in list(call.running)[most:]}
            decodes = [sequence for sequence in decodes if sequence not in sitting_out]
        # Short prompts overtake a long one, but only once for each chunk that it computes.
        if len(prompts) > 1 and self._is_long(prompts[0]) and self._overtaken != (prompts[0], prompts[0].computed):
            self._overtaken = (prompts[0], prompts[0].computed)
            prompts.sort(key=lambda sequence: (sequence.share.priority, self._is_long(sequence)))
        return decodes + prompts

    def _held_back(self) -> dict[_Call[SequenceT], int]:
        """Keep steps short for the smallest call, by limiting each call that is far larger than it."""
        calls = [call for call in self._line if call.running]
        if not [call for call in calls if call.waiting or len(call.running) > 1]:
            return {}
        smallest = min(calls, key=lambda call: (call.share.priority, call.load))
        most = max(self._least_decodes, 2 * smallest.load, len(calls))
        return {call: max(1, int(most / call.share.weight)) for call in calls if call.load > most}

    def _is_long(self, sequence: SequenceT) -> bool:
        return len(sequence.tokens) - (sequence.computed if sequence.blocks else 0) > max(1, self._short_prompt)


def _tokens_left(sequence: TokenSequence) -> int:
    return max(1, sequence.max_length - len(sequence.tokens))


def _need(call: _Call[SequenceT]) -> tuple[int, int]:
    """A sort key that puts first the call with the best claim to a seat. Equals keep their order."""
    return call.share.priority, len(call.running)
