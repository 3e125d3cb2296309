"""A tiny draft model never pays for itself, so tests have to make the engine use it."""

from hotshoe.engine.generation import model_drafter


def draft_at_no_cost(monkeypatch):
    monkeypatch.setattr(model_drafter, "row_cost", lambda *_: 0)
    monkeypatch.setattr(model_drafter, "step_cost", lambda _: 0)
