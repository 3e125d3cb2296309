"""A graph compiler can be a backend: each model is one graph, whose only inputs are the batch's tensors."""

import pkgutil

import pytest
import torch
from torch.utils import _pytree as pytree

from hotshoe.conformance._suite import open_subject
from hotshoe.portable import blank_generation_step, blank_pooling_step
from hotshoe_models import hotshoe_models

CASES = {
    (spec.model, task): spec.architecture for spec in hotshoe_models() for task in spec.tasks if task != "classify"
}


@pytest.mark.parametrize(("model", "task"), CASES)
@torch.no_grad()
def test_a_model_traces_as_one_graph_that_serves_other_inputs(model, task):
    config = {
        "architectures": [CASES[model, task]],
        "num_hidden_layers": 2,
        **pkgutil.resolve_name(model).example_config,
    }
    engine = open_subject("cpu", None).engine(
        config, task, on_reference=True, max_model_len=64, num_gpu_blocks_override=4
    )
    runner = engine.runtime.engine._executor._runner
    step = blank_generation_step([5], [9], 16) if task == "generate" else blank_pooling_step([5, 1, 3])
    leaves, nesting = pytree.tree_flatten(runner.prepare(step))

    def batch():
        """Nothing but its shapes is shared with the last: not the metadata, and not the cache."""
        fresh = [each.clone() if torch.is_tensor(each) else each for each in leaves]
        fresh[0].random_(200)
        for each in fresh:
            if torch.is_tensor(each) and each.is_floating_point():
                each.normal_()
        return pytree.tree_unflatten(fresh, nesting)

    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        runner.model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=False
    )
    for inputs in (batch(), batch()):
        copy = pytree.tree_map_only(torch.Tensor, torch.clone, inputs)
        assert torch.equal(compiled(inputs), runner.model(copy))
        torch.testing.assert_close(inputs.cache, copy.cache)
    assert len(graphs) == 1
