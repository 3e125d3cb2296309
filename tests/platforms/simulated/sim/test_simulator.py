"""The simulator must object to what a real accelerator would."""

import pytest
import torch

from hotshoe import DeviceError
from hotshoe.conformance import simulate

simulator = simulate()
DEVICE = simulator.device


def test_it_computes_on_a_device_of_its_own():
    x = torch.arange(6, device="sim").view(2, 3).float()
    x[:, 1] += torch.tensor([10.0, 20.0], device="sim")
    assert x.device.type == "sim"
    assert (x @ x.T).tolist() == [[125, 274], [274, 610]]
    assert torch.empty(3, device=DEVICE).isnan().all()


@pytest.mark.parametrize(
    "mix", [torch.add, torch.matmul, lambda a, b: torch.cat((b, a)), lambda a, b: a[b.long()], lambda a, b: b.add_(a)]
)
def test_mixing_host_and_device_tensors_raises(mix):
    with pytest.raises(RuntimeError, match="both sim and cpu"):
        mix(torch.ones(2, device=DEVICE), torch.ones(2))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: x.cpu(),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        torch.nonzero,
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_wait_for_the_device_is_counted(read, mode):
    before = simulator.syncs
    with mode():
        x = torch.ones(4).to(DEVICE).exp()[torch.zeros(2, dtype=torch.long, device=DEVICE)]
        assert simulator.syncs == before
        read(x)
    assert simulator.syncs == before + 1


def test_new_shapes_are_counted():
    torch.ones(1234, device=DEVICE).sin()
    known = len(simulator.shapes)
    torch.ones(1234, device=DEVICE).sin()
    assert len(simulator.shapes) == known
    torch.ones(1235, device=DEVICE).sin()
    assert len(simulator.shapes) > known


def test_memory_is_limited_and_comes_back(monkeypatch):
    before = simulator.allocated
    monkeypatch.setattr(simulator, "memory_limit", before + 6000)
    view = torch.ones(1000, device=DEVICE)[:1]
    assert simulator.allocated == before + 4000
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1000, device=DEVICE)
    del view
    assert simulator.allocated == before


def test_a_captured_graph_replays_on_the_same_memory_and_cannot_wait():
    x = torch.ones(2, device=DEVICE)
    result, replay = simulator.capture(lambda: (x * 2).sum())
    x.fill_(5)
    replay()
    assert result.item() == 20
    with pytest.raises(RuntimeError, match="cannot be captured"):
        simulator.capture(lambda: x.sum().item())


def test_a_process_has_one():
    assert simulate("sim") is simulator
    with pytest.raises(DeviceError, match="already simulates 'sim'"):
        simulate("other")
