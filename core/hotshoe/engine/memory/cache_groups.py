"""Sorts a model's attention layers into cache groups, so that those with a window can hold only their window.

Each group has its own block table. All draw on one pool, whose blocks are as large as the largest group needs.
"""

from collections.abc import Sequence
from dataclasses import replace

from hotshoe.engine.scheduling.window_blocks import WindowGroups
from hotshoe.plugin import AttentionSpec

# Each table costs host time in every step.
_MOST_WINDOW_GROUPS = 8
# Groups of unequal size leave parts of blocks unused, and a sequence shorter than the window gains nothing for that.
_MOST_WASTE = 0.2


def group_layers(specs: Sequence[AttentionSpec], max_model_len: int) -> tuple[list[AttentionSpec], WindowGroups] | None:
    """Return the specs with their `cache_group` set, and the groups. Return None if that would save too little."""
    reaches = {index: spec.window or spec.chunk or max_model_len for index, spec in enumerate(specs)}
    windowed = [index for index, reach in reaches.items() if 2 * reach < max_model_len]
    sizes = [spec.kv_heads * (spec.head_size + (0 if spec.latent else spec.output_size)) for spec in specs]
    full_size = sum(sizes) - sum(sizes[index] for index in windowed)

    def block_size(count: int) -> int:
        return max(full_size, *(sum(sizes[index] for index in windowed[group::count]) for group in range(count)))

    counts = range(1, min(len(windowed), _MOST_WINDOW_GROUPS) + 1)
    thrifty = [count for count in counts if (1 + count) * block_size(count) <= (1 + _MOST_WASTE) * sum(sizes)]
    if not thrifty:
        return None
    count = min(thrifty, key=block_size)
    grouped = list(specs)
    for place, index in enumerate(windowed):
        grouped[index] = replace(specs[index], cache_group=1 + place % count)
    return grouped, WindowGroups(count, window=max(reaches[index] for index in windowed))
