"""`hotshoe verify`: checks one model's answers on one device."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from hotshoe._discovery import Plugins
from hotshoe.cli import options
from hotshoe.cli.flags import with_flags

_PROMPT = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest to look for its 3 cubs."


@with_flags(engine=options.ENGINE_FLAGS)
def verify(
    model: options.Model,
    prompt: Annotated[str, typer.Option(help="The text to run, such as one that fails.", show_default=False)] = _PROMPT,
    image: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="An image file to put before the text.")
    ] = None,
    as_json: options.AsJson = False,
    *,
    engine: dict[str, Any],
) -> None:
    """Run a model on a device beside the portable float32 path, and name the first layer and op that go wrong."""
    # One short sequence needs no large shapes, which some devices would spend minutes warming up.
    args = options.engine_args(model, {"max_num_seqs": 1, **engine})
    plugins = Plugins()
    name, platform = plugins.open(args.device, args.additional_config or {})
    from hotshoe.conformance import _verify

    verdict = _verify.verify(args, name, platform, plugins, prompt, image.read_bytes() if image else None)
    if as_json:
        print(json.dumps({"model": model, "agrees": verdict.divergence is None, **asdict(verdict)}, indent=2))
    elif divergence := verdict.divergence:
        print(f"{model} on {name} first goes wrong in {divergence.layer}, at {divergence.op}: {divergence.detail}")
    else:
        print(
            f"{model} on {name} agrees with the portable float32 path, in {verdict.ops_checked} op calls and as a whole"
        )
    if verdict.divergence:
        raise typer.Exit(1)
