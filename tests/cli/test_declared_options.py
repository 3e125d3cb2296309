"""One declaration gives an option's check, flag and config key, and one table gives every refusal."""

import dataclasses
import json
import subprocess
import sys

import pytest
import typer
import yaml
from typer.testing import CliRunner

from hotshoe import ConfigurationError, EngineArgs, InvalidRequestError, PoolingParams, SamplingParams
from hotshoe._types import vllm_compat
from hotshoe._types.options import Choice, Size, Strings, Switch, check_options, option
from hotshoe._util.validation import Fields
from hotshoe.cli import config_file
from hotshoe.cli.flags import flags_of, with_flags
from hotshoe.server.routes import schemas
from hotshoe.server.settings import ModelSettings, ServerSettings


@dataclasses.dataclass
class Novel:
    rank: int = option(2048, Size(1, 4096), "A size.", aliases=("-r",))
    policy: str | None = option(None, Choice("a", "b"), "A choice.")
    eager: bool = option(True, Switch(), "A switch.", aliases=("-e",))
    words: list[str] | None = option(None, Strings(), "A list.")
    hidden: bool = option(False, Switch(), "No flag.", flag=None)

    def __post_init__(self):
        check_options(Novel, Fields(self, InvalidRequestError))


def test_a_declaration_gives_the_flag_its_help_and_the_config_key(tmp_path):
    app, seen = typer.Typer(rich_markup_mode=None), []

    @app.command()
    @with_flags(given=flags_of(Novel))
    def command(*, given):
        seen.append(Novel(**given))

    expected = Novel(rank=1024, policy="b", eager=False, words=["x", "y"])
    CliRunner().invoke(app, "-r 1K --policy b --no-eager --words x --words y")
    assert seen == [expected]

    shown = " ".join(CliRunner().invoke(app, "--help").output.split())
    for text in ("A size. Default: 2K.", "A choice. One of a, b.", "A switch. Default: on."):
        assert text in shown
    assert "hidden" not in shown

    (tmp_path / "c.yaml").write_text("rank: 1K\npolicy: b\nno-eager: true\nwords: [x, y]")
    values, _ = config_file.read(tmp_path / "c.yaml", flags_of(Novel), ())
    assert Novel(**values) == expected


@pytest.mark.parametrize("bad", [{"rank": 4097}, {"rank": None}, {"policy": "c"}, {"eager": 1}, {"words": [1]}])
def test_a_declaration_gives_the_check(bad):
    with pytest.raises(InvalidRequestError, match=f"{next(iter(bad))} must be"):
        Novel(**bad)


@pytest.mark.parametrize("name", vllm_compat.ENGINE)
def test_a_refused_option_is_treated_alike_in_python_flags_and_yaml(serve, name):
    idle = vllm_compat.ENGINE[name]
    active = not idle[0] if idle and isinstance(idle[0], bool) else 7
    dashed = name.replace("_", "-")

    def as_flag_and_as_yaml(value):
        flag = f"--{dashed} {value}"
        if isinstance(value, bool):
            flag = f"--{dashed}" if value else f"--no-{dashed}"
        return serve(f"M {flag}"), serve("M", yaml.safe_dump({dashed: value}))

    for value in idle:
        assert EngineArgs("M", **{name: value}) == EngineArgs("M")
        for _, (model,) in as_flag_and_as_yaml(value):
            assert model.engine == EngineArgs("M", seed=None)

    with pytest.raises(ConfigurationError, match=f"{name}={active} is not supported"):
        EngineArgs("M", **{name: active})
    for error in as_flag_and_as_yaml(active):
        assert name in error.replace("-", "_")
        assert "is not supported" in error


def test_no_option_is_both_declared_and_refused():
    for cls, refused in [
        (EngineArgs, vllm_compat.ENGINE),
        (EngineArgs, vllm_compat.ENGINE_SERVING),
        (ServerSettings, vllm_compat.ENGINE),
        (ModelSettings, vllm_compat.ENGINE),
        (SamplingParams, vllm_compat.SAMPLING_PARAMS),
        (PoolingParams, vllm_compat.POOLING_PARAMS),
    ]:
        assert not {field.name for field in dataclasses.fields(cls)} & refused.keys()
    for body in vars(schemas).values():
        if hasattr(body, "lacking"):
            assert not body.model_fields.keys() & body.lacking.keys()


@pytest.mark.slow
def test_help_imports_neither_torch_nor_the_web_framework():
    program = (
        "import atexit, json, sys; from hotshoe.cli import main;"
        "atexit.register(lambda: print(json.dumps(list(sys.modules)), file=sys.stderr)); main()"
    )
    done = subprocess.run([sys.executable, "-c", program, "serve", "--help"], capture_output=True, text=True)
    assert "--max-model-len" in done.stdout
    assert not {"torch", "transformers", "fastapi"} & set(json.loads(done.stderr))
