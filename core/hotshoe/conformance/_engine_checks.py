"""Whole engines: every architecture and task, and all that scheduling and sampling ask of a runner."""

import pkgutil
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.params import SamplingParams
from hotshoe.conformance._agreement import generate, require_same_logprobs, require_same_vectors, single_engine
from hotshoe.conformance._compare import logprob_tolerance, require, value_tolerance
from hotshoe.conformance._subject import VOCAB_SIZE, Check, Subject
from hotshoe.engine.generation.task import GenerationHandler
from hotshoe.engine.lora.slots import Adapter
from hotshoe.plugin import Task

_NEW_TOKENS = 6
_TAKES_IMAGES = "MiniCPMV"


def engine_checks(subject: Subject) -> Iterator[Check]:
    dtypes = subject.capabilities.dtypes
    exact = "float32" if "float32" in dtypes else dtypes[0]
    # Architectures that share a model file and a task run the same code, so they share a check.
    cases: dict[tuple[str, Task], str] = {}
    for spec in subject.plugins.models.values():
        for task in spec.tasks:
            cases.setdefault((spec.model, task), spec.architecture)

    tasks_seen = set()
    for (model, task), architecture in sorted(cases.items(), key=lambda case: "Llama" not in case[1]):
        name, example = f"models/{model.rpartition(':')[2]}/{task}", _example_config(model)
        if task not in subject.capabilities.tasks:
            yield Check(name, None, "the platform does not declare this task")
        elif example is None:
            yield Check(name, None, "the model cannot be imported or has no example_config")
        else:
            config = {
                "architectures": [architecture],
                "num_hidden_layers": 2,
                "max_position_embeddings": 1024,
                **example,
            }
            scenarios = partial(Scenarios, subject, config, task)
            # The first model of a task tries the runner. The others only add layers, so few shapes will do.
            for dtype in (exact,) if task in tasks_seen else dtypes:
                run = scenarios(dtype).batch if task == "generate" else scenarios(dtype).pool
                yield Check(f"{name}/{dtype}", partial(run, brief=task in tasks_seen))
            if task == "generate" and task not in tasks_seen:
                engine = scenarios(exact)
                for scenario in (
                    engine.prefix_cache,
                    engine.preemption,
                    engine.sampling,
                    engine.speculation,
                    engine.lora,
                ):
                    yield Check(f"engine/{scenario.__name__.replace('_', '-')}", scenario)
            if architecture == _TAKES_IMAGES:
                yield Check("engine/images", scenarios(exact).images)
            tasks_seen.add(task)


def _example_config(model: str) -> Mapping[str, Any] | None:
    try:
        example: Mapping[str, Any] | None = pkgutil.resolve_name(model).example_config
    except ImportError:  # another plugin's fault is no verdict on this platform
        return None
    return example


def _prompts(*lengths: int) -> list[dict[str, list[int]]]:
    return [{"prompt_token_ids": torch.randint(3, VOCAB_SIZE, (length,)).tolist()} for length in lengths]


def _params(**fields: Any) -> SamplingParams:
    defaults: dict[str, Any] = {"temperature": 0, "max_tokens": _NEW_TOKENS, "ignore_eos": True, "logprobs": 1}
    return SamplingParams(**defaults | fields)


def _random_adapter(key: bytes, shapes: Mapping[str, tuple[int, ...]], rank: int) -> Adapter:
    matrices = {
        name: ((torch.randn(rank, inputs) / inputs**0.5).numpy(), (torch.randn(outputs, rank) / 2 / rank**0.5).numpy())
        for name, (outputs, inputs) in shapes.items()
    }
    return Adapter(key, matrices)


class Scenarios:
    """Requests to run on an engine of one model, task and dtype, and compare with the reference."""

    def __init__(self, subject: Subject, config: Mapping[str, Any], task: Task, dtype: str) -> None:
        self._subject = subject
        self._config = config
        self._task = task
        self._dtype = dtype
        # Lengths are in these units, so that sequences cross blocks whatever their size.
        self._unit = max(16, subject.capabilities.block_sizes[0])

    def batch(self, *, brief: bool) -> None:
        """More requests than run at once, with prompts that are cut into chunks and decodes that cross blocks."""
        prompts = _prompts(14, 37, 1) if brief else _prompts(self._unit - 2, 1, max(self._unit, 32) + 9, 7, 20)
        params = [_params(max_tokens=_NEW_TOKENS + index, prompt_logprobs=1) for index in range(len(prompts))]
        engine = self._engine(max_num_seqs=2, max_model_len=48) if brief else self._engine()
        self._compare(generate(engine, prompts, params))
        if marker := engine.runtime.generation().image_marker:
            self._image(engine, marker)

    def prefix_cache(self) -> None:
        engine, (prompt,) = self._engine(), _prompts(self._unit + 5)
        fork = {"prompt_token_ids": [*prompt["prompt_token_ids"][: self._unit], 5]}
        generate(engine, [prompt], _params())
        results = generate(engine, [prompt, fork], _params())
        require(all(result.num_cached_tokens for result in results), "no prompt came from the prefix cache")
        self._compare(results)

    def preemption(self) -> None:
        blocks = 3 * self._unit // self._subject.capabilities.block_sizes[0]
        for swap_space in (0, 0.01):
            engine = self._engine(num_gpu_blocks_override=blocks, swap_space=swap_space, max_num_batched_tokens=256)
            self._compare(generate(engine, _prompts(*[self._unit - 2] * 3), _params(max_tokens=10)))
            flow = single_engine(engine).handler
            require(isinstance(flow, GenerationHandler) and flow.scheduler.preemptions > 0, "nothing was preempted")

    def sampling(self) -> None:
        engine, prompts = self._engine(), _prompts(5, 9, 3, 12)
        params = [
            _params(temperature=2, seed=1, top_k=3),
            _params(temperature=1, seed=2, allowed_token_ids=[7, 8]),
            _params(logit_bias={9: 100}),
            _params(
                allowed_token_ids=range(10, 10 + _NEW_TOKENS),
                logit_bias=dict.fromkeys(range(VOCAB_SIZE), 50),
                repetition_penalty=100,
            ),
        ]
        results = generate(engine, prompts, params)
        self._compare(results, greedy=False)
        top_k, allowed, biased, penalised = (result.outputs[0] for result in results)
        ranks = {row[token].rank for token, row in zip(top_k.token_ids, top_k.logprobs or (), strict=True)}
        require(ranks <= {1, 2, 3} and ranks != {1}, f"the sampler drew ranks {ranks} with top_k=3")
        require(set(allowed.token_ids) <= {7, 8}, "the sampler ignored allowed_token_ids")
        require(set(biased.token_ids) == {9}, "the sampler ignored logit_bias")
        require(len(set(penalised.token_ids)) >= _NEW_TOKENS - 1, "the sampler ignored repetition_penalty")
        again = generate(engine, prompts[:1], params[:1])[0].outputs[0]
        require(again.token_ids == top_k.token_ids, "a seeded request drew other tokens when it ran alone")

    def speculation(self) -> None:
        """Drafted tokens come in one piece or as decodes that share blocks, as the runner's limits say."""
        engine = self._engine(speculative_config={"prompt_lookup_min": 1})
        prompt = {"prompt_token_ids": [3, *[9] * (self._unit - 4)]}
        self._compare(generate(engine, [prompt], _params(max_tokens=10, logit_bias={9: 100})), greedy=False)
        flow = single_engine(engine).handler
        require(isinstance(flow, GenerationHandler) and flow.accepted > 0, "no drafted token was accepted")

    def lora(self) -> None:
        """Three adapters take turns in two slots, beside the base. A graph must see each write to a slot."""
        options: dict[str, Any] = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
        engine = self._engine(**options)
        reference = self._subject.engine(self._config, "generate", on_reference=True, **options)
        assert reference.runtime.adapters is not None
        shapes = reference.runtime.adapters.targets.shapes
        adapters = [None, *(_random_adapter(bytes([rank]), shapes, rank) for rank in (8, 3, 5))]
        results = generate(engine, _prompts(9, 20, 1, 7), _params(prompt_logprobs=1), adapters)
        tolerance = logprob_tolerance(*self._subject.loosest_types(self._dtype, cached=True))
        for result, adapter in zip(results, adapters, strict=True):
            require_same_logprobs(result, reference, tolerance, lora=adapter)

    def images(self) -> None:
        """Features stand in for tokens with negative ids, in a prompt that is cut into chunks."""
        from PIL import Image

        ours = self._engine(max_num_seqs=2, max_model_len=48)
        text = f"{ours.runtime.generation().image_marker}" * 2
        noise = [torch.randint(256, shape, dtype=torch.uint8).numpy() for shape in ((60, 80, 3), (90, 50, 3))]
        prompt = {"prompt": text, "multi_modal_data": {"image": [*map(Image.fromarray, noise)]}}
        # Token ids cannot stand for an image, so both engines are made to say the same instead.
        params = _params(allowed_token_ids=[7], max_tokens=3)
        reference = self._subject.engine(self._config, "generate", on_reference=True)
        found, expected = (generate(engine, [prompt], params)[0].outputs[0].logprobs for engine in (ours, reference))
        tolerance = logprob_tolerance(*self._subject.loosest_types(self._dtype, cached=True))
        for row, expected_row in zip(found or (), expected or (), strict=True):
            error = abs(row[7].logprob - expected_row[7].logprob)
            fault = f"after images, the generation runner has a logprob that is off by {error:.2g}"
            require(error <= tolerance, f"{fault}; {tolerance:g} is allowed")

    def pool(self, *, brief: bool) -> None:
        prompts, context = (_prompts(19, 1, 30), 32) if brief else (_prompts(19, 1, 40, 7, 19), 64)
        # A few layers add up their rounding.
        tolerance = 3 * value_tolerance(*self._subject.loosest_types(self._dtype, cached=False))
        mean = {"pooling_type": "MEAN"}
        for pooler in (None,) if self._task != "embed" else (mean,) if brief else (None, mean):
            options: dict[str, Any] = {"pooler_config": pooler, "max_model_len": context, "max_num_batched_tokens": 64}
            options["hf_overrides"] = {"num_labels": 8}
            ours = self._subject.engine(self._config, self._task, dtype=self._dtype, **options)
            require_same_vectors(
                ours, self._subject.engine(self._config, self._task, on_reference=True, **options), prompts, tolerance
            )

    def _image(self, engine: RequestFactory, marker: str) -> None:
        """The prompt's own logprobs show the image's features, at every place that they take."""
        image = torch.randint(256, (60, 90, 3), dtype=torch.uint8).numpy()
        prompt = {"prompt": f"{marker}a", "multi_modal_data": {"image": image}}
        scores = []
        for each in (engine, self._subject.engine(self._config, "generate", on_reference=True)):
            (result,) = generate(each, [prompt], _params(max_tokens=0, prompt_logprobs=0))
            scores.append([entry.logprob for row in result.prompt_logprobs or () for entry in (row or {}).values()])
        error = max(abs(ours - theirs) for ours, theirs in zip(*scores, strict=True))
        tolerance = logprob_tolerance(*self._subject.loosest_types(self._dtype, cached=True))
        require(error <= tolerance, f"after an image, a logprob is off by {error:.2g}; {tolerance:g} is allowed")

    def _engine(self, **options: Any) -> RequestFactory:
        context = max(self._unit, 32) + 32
        blocks = 4 * -(-context // self._subject.capabilities.block_sizes[0])
        sizes: dict[str, Any] = {"max_num_seqs": 3, "max_num_batched_tokens": 32, "num_gpu_blocks_override": blocks}
        limit = min(context, options.get("num_gpu_blocks_override", blocks) * self._subject.capabilities.block_sizes[0])
        return self._subject.engine(
            self._config, "generate", dtype=self._dtype, **{"max_model_len": limit, **sizes, **options}
        )

    def _compare(self, results: list[Any], *, greedy: bool = True) -> None:
        reference = self._subject.engine(self._config, "generate", on_reference=True)
        tolerance = logprob_tolerance(*self._subject.loosest_types(self._dtype, cached=True))
        for result in results:
            require_same_logprobs(result, reference, tolerance, greedy=greedy)
