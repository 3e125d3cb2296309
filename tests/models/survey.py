"""Tries a tiny copy of every decoder that transformers has: python -m tests.models.survey [MODEL_TYPE ...]

It counts those that are right, refused and wrong, and fails unless none is wrong or crashes.
"""

import argparse
import logging
import re
import sys
import tempfile
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from hotshoe import ModelLoadError
from tests.support import tiny

PAGE = Path(__file__).parents[2] / "docs/models.md"
HEADING = "## Every family\n"
TOLERANCE = 1e-3
_MOST_WEIGHTS = 60e6


def model_types():
    tables = (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    return sorted({name for table in tables for name in table})


def try_family(model_type, **options):
    """Returns "right", "refused", "wrong", "crashed" or "untried", and what there is to say about it."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            reference = _save(folder, model_type)
        except Exception as error:
            return "untried", _one_line(error)
        try:
            with tiny.load(folder, **options) as llm:
                error = tiny.largest_error(llm, reference)
        except ModelLoadError as error:
            reason = str(error).replace(folder, "it")
            return "refused", re.sub(r"^.*cannot run it: |\. Plugins implement.*$", "", reason, flags=re.DOTALL)
        except Exception as error:
            return "crashed", _one_line(error)
    return "right" if error < TOLERANCE else "wrong", f"{error:.0e}"


def _save(folder, model_type):
    config = tiny.config(model_type)
    with torch.device("meta"):
        weights = tiny.model_class(config)._from_config(config).num_parameters()
    if weights > _MOST_WEIGHTS:
        raise ValueError(f"its tiny copy has {weights} weights")
    reference = tiny.save(folder, model_type)
    with torch.no_grad():
        logits = reference(input_ids=torch.tensor([tiny.PROMPTS[0]["prompt_token_ids"]]), use_cache=False).logits
    if not logits.isfinite().all():
        raise ValueError("transformers' own logits are not finite")
    return reference


def _one_line(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def section(outcomes):
    def names(kind, reason=None):
        chosen = [name for name, (each, why) in outcomes.items() if each == kind and reason in (None, _plain(why))]
        return ", ".join(f"`{name}`" for name in chosen)

    reasons = sorted({_plain(why) for kind, why in outcomes.values() if kind == "refused"})
    paragraphs = [
        f"`python -m tests.models.survey --write` makes this section. It tries a tiny random copy of each decoder in "
        f"transformers {transformers.__version__}, alone or inside a model with images, on text. Families are named "
        f"by `model_type`. {summary(outcomes)}",
        f"**Right:** every log-probability is within {TOLERANCE} of transformers' in float32, for prompts that are "
        "batched, chunked, and longer than the model's windows.",
        names("right"),
        "**Untried:** transformers itself could not build the tiny copy, or run it on text alone.",
        names("untried"),
        "**Refused:**",
    ]
    text = "\n\n".join(textwrap.fill(each, 120, break_on_hyphens=False) for each in paragraphs)
    rows = "".join(f"| {reason} | {names('refused', reason)} |\n" for reason in reasons)
    return f"{text}\n\n| Reason | Families |\n|---|---|\n{rows}"


def _plain(reason):
    """Leaves out what tells one family's refusal from another's of the same kind."""
    reason = re.sub(r" \(.*", "", reason, flags=re.DOTALL)
    reason = re.sub(r"^it (lacks|has no place).*", "its tensors are not those that the model needs", reason)
    reason = re.sub(r"^\S+ is a stack", "it has a stack", reason)
    return re.sub(r"only \d+ of its \d+ layers", "not all its layers", reason)


def summary(outcomes):
    counts = defaultdict(int, dict.fromkeys(("right", "refused", "wrong"), 0))
    for kind, _ in outcomes.values():
        counts[kind] += 1
    return f"Of {len(outcomes)}: {', '.join(f'{count} {kind}' for kind, count in counts.items())}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--write", action="store_true", help=f"Rewrite the last section of docs/{PAGE.name}.")
    args = parser.parse_args()
    if args.write and args.model_types:
        parser.error("--write needs every family")
    warnings.simplefilter("ignore")
    logging.getLogger("hotshoe").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    outcomes = {}
    for name in args.model_types or model_types():
        outcomes[name] = try_family(name, additional_config={"threads": 1}, use_tqdm_on_load=False)
        print(name, *outcomes[name], flush=True)
    print(summary(outcomes))
    if any(kind in ("wrong", "crashed") for kind, _ in outcomes.values()):
        sys.exit(1)
    if args.write:
        PAGE.write_text(f"{PAGE.read_text().partition(HEADING)[0]}{HEADING}\n{section(outcomes)}")


if __name__ == "__main__":
    main()
