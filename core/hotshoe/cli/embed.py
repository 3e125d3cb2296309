"""`hotshoe embed`: prints the embeddings of texts."""

from dataclasses import fields, replace
from typing import Annotated, Any

import typer

from hotshoe._types.errors import HotshoeError
from hotshoe._types.params import PoolingParams
from hotshoe.cli import options
from hotshoe.cli.batch import Batch, checked
from hotshoe.cli.flags import flags_of, with_flags
from hotshoe.cli.input_file import Item, read_items
from hotshoe.engine.pooling.task import PoolingRequest


@with_flags(pooling=flags_of(PoolingParams), engine=options.ENGINE_FLAGS | options.POOLING_FLAGS)
def embed(
    model: options.Model,
    texts: Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...", help="The texts to embed.")] = None,
    input_file: options.InputFile = None,
    output: options.OutputFile = None,
    as_json: options.AsJson = False,
    *,
    pooling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Print each text's embedding as a JSON array, one a line."""
    if bool(texts) == (input_file is not None):
        raise HotshoeError("give either a TEXT or --input FILE")
    asked = PoolingParams(**pooling)
    if input_file is None:
        items = [Item(f"text {number}", text) for number, text in enumerate(texts or (), 1)]
    else:
        items = read_items(input_file, [field.name for field in fields(PoolingParams)], takes_messages=False)

    def make_request(item: Item) -> PoolingRequest:
        return factory.pool("embed", [item.prompt], replace(asked, **item.params), None)[0]

    def records(index: int, request: PoolingRequest) -> list[Any]:
        # As text, float32 prints its shortest exact form.
        embedding = None if request.error else [float(value) for value in request.vector.astype(str)]
        if not (as_json or output or input_file is not None):
            return [embedding]
        outcome = {"error": request.error} if request.error else {"embedding": embedding}
        return [{"index": index, **items[index].labels, "tokens": len(request.token_ids), **outcome}]

    with Batch(items, output, [model, pooling, engine.get("pooler_config")], [1] * len(items)) as batch:
        if batch.remaining:
            factory = options.load(model, engine, convert="embed")
            batch.run(factory, checked(batch.remaining, make_request), records)
