"""Draws the speed table as an SVG: a pair of bars for each cell, scaled so that the best peer's is 1."""

from collections.abc import Sequence

from benchmarks.speed import Cell

_WIDTH, _LEFT, _LONGEST, _ROW = 760, 150, 420, 38


def draw(cells: Sequence[Cell]) -> str:
    unit = _LONGEST / max(1, *(cell.ours / cell.best_peer[1] for cell in cells))
    height = _ROW * len(cells) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" font-size="12">',
        "<style>text { font-family: sans-serif }</style>",
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
    ]
    for index, cell in enumerate(cells):
        top, (peer, rate) = 8 + _ROW * index, cell.best_peer
        parts.append(f'<text x="{_LEFT - 8}" y="{top + 18}" text-anchor="end">{cell.workload}, {cell.weights}</text>')
        ratio = cell.ours / rate
        for y, length, colour, label in (
            (top, ratio * unit, "#d9480f", f"Hotshoe {ratio:.2f}x"),
            (top + 15, unit, "#adb5bd", peer),
        ):
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{length:.0f}" height="13" fill="{colour}"/>')
            parts.append(f'<text x="{_LEFT + length + 5:.0f}" y="{y + 11}">{label}</text>')
    return "\n".join([*parts, "</svg>\n"])
