"""Biases, penalties and masks: tensor functions that change logits in place."""

import torch
from torch import Tensor

from hotshoe.plugin import StepSize

# Looking a token up costs about as much as passing over this many in order.
_LOOKUP_COST = 6


def add_bias(logits: Tensor, samples: Tensor, token_ids: Tensor, values: Tensor) -> None:
    logits[samples, token_ids] = logits[samples, token_ids] + values


def add_dense_bias(logits: Tensor, samples: Tensor, values: Tensor) -> None:
    logits.index_add_(0, samples, values.expand(len(samples), -1))


def add_dense_bias_once(logits: Tensor, samples: Tensor, values: Tensor) -> None:
    """Slower, but a sample that padding repeats counts once."""
    logits[samples] = logits[samples] + values


def penalise_listed(logits: Tensor, samples: Tensor, token_ids: Tensor, repetition: Tensor, amounts: Tensor) -> None:
    logits[samples, token_ids] = _repeated(logits[samples, token_ids], repetition) - amounts


def restrict(logits: Tensor, samples: Tensor, mask: Tensor) -> None:
    logits[samples] = logits[samples].masked_fill(~mask, -torch.inf)


def _repeated(logits: Tensor, repetition: Tensor) -> Tensor:
    return torch.where(logits > 0, logits / repetition, logits * repetition)


class TokenCounts:
    """A table on the device, with a line for each penalised sequence. `CountedPenalties` says how it is used."""

    def __init__(self, size: StepSize, vocab_size: int, device: torch.device) -> None:
        self.listed_width = self._listed_width(size, vocab_size)
        """How many of a line's tokens are also listed, so that only their logits need be visited."""
        self._counts = torch.empty((size.sequences, vocab_size), dtype=torch.float32, device=device)
        self._listed = torch.empty((size.sequences, self.listed_width), dtype=torch.int32, device=device)

    @classmethod
    def bytes_for(cls, size: StepSize, vocab_size: int) -> int:
        return 4 * size.sequences * (vocab_size + cls._listed_width(size, vocab_size))

    @staticmethod
    def _listed_width(size: StepSize, vocab_size: int) -> int:
        return min(size.context, vocab_size // _LOOKUP_COST) + 1

    def clear(self, lines: Tensor) -> None:
        self._counts.index_fill_(0, lines.long(), 0)
        self._listed.index_fill_(0, lines.long(), 0)

    def add(self, lines: Tensor, places: Tensor, token_ids: Tensor, counts: Tensor) -> None:
        self._counts.index_put_((lines, token_ids), counts, accumulate=True)
        self._listed[lines, places.clamp(max=self.listed_width - 1)] = token_ids

    def add_drawn(self, token_ids: Tensor, indices: Tensor) -> None:
        """Only padding repeats a line here, so nothing has to accumulate, which an accelerator does by sorting."""
        samples, lines, places = indices.unbind()
        drawn = token_ids.index_select(0, samples)
        self._counts[lines, drawn] = self._counts[lines, drawn] + 1
        self._listed[lines, places] = drawn

    def penalise(self, logits: Tensor, width: int | None, indices: Tensor, settings: Tensor) -> None:
        """Visit the first `width` listed tokens of each line, or without it the whole vocabulary.

        `indices` are the samples, their lines and their places in the list. `settings` are their repetition penalties,
        which those for frequency and presence may follow.
        """
        samples, lines, _ = indices.unbind()
        if width is None:
            counts = self._counts.index_select(0, lines)
            logits[samples] = _penalised_by_counts(logits.index_select(0, samples), counts, settings)
            return
        # A token that is listed twice, or only as filling, gets the same value each time.
        token_ids = self._listed[:, :width].index_select(0, lines).long()
        in_logits, in_counts = token_ids.add(indices[:2, :, None], alpha=self._counts.shape[1]).view(2, -1).unbind()
        counts = self._counts.view(-1).index_select(0, in_counts).view_as(token_ids)
        logits = logits.view(-1)
        seen = logits.index_select(0, in_logits).view_as(token_ids)
        logits.scatter_(0, in_logits, _penalised_by_counts(seen, counts, settings).view(-1))


def _penalised_by_counts(logits: Tensor, counts: Tensor, settings: Tensor) -> Tensor:
    repetition, *by_count = settings.unsqueeze(2).unbind()
    penalised = _repeated(logits, repetition)
    if by_count:
        frequency, presence = by_count
        generated = counts.floor()
        penalised = penalised - (frequency * generated + presence * generated.clamp(max=1))
    return torch.where(counts > 0, penalised, logits)
