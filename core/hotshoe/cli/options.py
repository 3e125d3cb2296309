"""The arguments and groups of flags that several commands share, and the engine that they describe."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError
from hotshoe._types.params import SamplingParams
from hotshoe.cli.flags import Flag, flags_of

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model on the Hugging Face hub, or a folder.")]
InputFile = Annotated[
    str | None,
    typer.Option("--input", metavar="FILE", help="Text lines, JSON or CSV; - for stdin. Writes JSON Lines."),
]
OutputFile = Annotated[
    Path | None,
    typer.Option("--output", metavar="FILE", help="Write JSON Lines here. The same command resumes a run cut short."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Write JSON.")]

ENGINE_FLAGS = {
    **flags_of(EngineArgs),
    "pipeline_parallel_size": Flag(int, "Only 1.", aliases=("-pp",)),
    "verbose": Flag(bool, "Log what start-up decides, and the tracebacks of errors."),
}
GENERATION_FLAGS = flags_of(EngineArgs, "generation")
POOLING_FLAGS = flags_of(EngineArgs, "pooling")
TASK_FLAGS = flags_of(EngineArgs, "task")
# A command takes its sampling defaults from the model.
SAMPLING_FLAGS = flags_of(SamplingParams, show_defaults=False)
REPORT_FLAGS = flags_of(SamplingParams, "report", show_defaults=False)


def load(model: str, engine: Mapping[str, Any], **fixed: Any) -> RequestFactory:
    return RequestFactory.load(engine_args(model, {**engine, **fixed}))


def refuse_beside_url(engine: Mapping[str, Any]) -> None:
    if misplaced := engine.keys() - {"verbose"}:
        raise ConfigurationError(f"--{min(misplaced).replace('_', '-')} is for a model in process, not for --url")


def engine_args(model: str, engine: Mapping[str, Any]) -> EngineArgs:
    options = dict(engine)
    if options.pop("verbose", False):
        logging.getLogger("hotshoe").setLevel(logging.DEBUG)
    # With no seed of its own, the engine gives another sample each time the command is run.
    options.setdefault("seed", None)
    return EngineArgs(model, **options)
