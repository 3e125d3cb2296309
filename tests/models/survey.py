"""Tries a tiny copy of every decoder that transformers has: python -m tests.models.survey [MODEL_TYPE ...]

It counts those that are right, refused and wrong, and fails if one is wrong, crashes, or is refused only once its
weights are there.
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
from tests.support import checkpoints, tiny

PAGE = Path(__file__).parents[2] / "docs/models.md"
HEADING = "## Every family\n"
TOLERANCE = 1e-3
_MOST_WEIGHTS = 100e6
_BITS_VARY = "its last bits vary with the batch"
FAILURES = ("wrong", "crashed", "refused late")


def model_types():
    tables = (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    return sorted({name for table in tables for name in table})


def try_family(model_type, **options):
    """Returns "right", "refused", "untried" or one of `FAILURES`, and what there is to say about it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            reference = _save(folder, model_type)
        except Exception as error:
            reason = _refusal_before_download(folder, model_type)
            # Code that fails here has failed for transformers too, which says nothing of a real checkpoint.
            is_refused = reason and not reason.startswith("its code fails")
            return ("refused", reason) if is_refused else ("untried", _one_line(error))
        try:
            with tiny.load(folder, enable_prefix_caching=False, **options) as llm:
                error = tiny.largest_error(llm, reference)
                has_same_bits = tiny.has_the_same_bits_in_any_batch(llm)
        except ModelLoadError as error:
            can_be_read = not type(reference).from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]
            reason = _refusal_before_download(folder, model_type)
            if reason:
                return "refused", reason
            return "refused late" if can_be_read else "untried", _one_line(error)
        except Exception as error:
            return "crashed", _one_line(error)
    if not error < TOLERANCE:
        return "wrong", f"{error:.0e}"
    return "right", f"{error:.0e}" if has_same_bits else _BITS_VARY


def _refusal_before_download(folder, model_type):
    """Loads a folder with no weights. If there is no tiny config, it takes the family's default."""
    (folder / "model.safetensors").unlink(missing_ok=True)
    if not (folder / "config.json").exists():
        default = {"model_type": model_type, "architectures": [tiny.class_name(model_type)]}
        checkpoints.edit_json(folder / "config.json", **default)
        checkpoints.byte_level_tokenizer().save_pretrained(folder)
    try:
        tiny.load(folder, limit_mm_per_prompt={"image": 0})
    except ModelLoadError as error:
        found = re.search(r"cannot run it: (.*)\. Plugins implement|(this model's attention.*)", str(error), re.DOTALL)
        return found and (found[1] or found[2])
    raise AssertionError("a model has loaded with no weights")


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
        f"On the CPU these give the same bits in any batch, but for: {names('right', _BITS_VARY) or 'none'}.",
        "**Untried:** transformers itself could not build the tiny copy, run it on text alone, or read it back.",
        names("untried"),
        "**Refused,** before any weight is downloaded:",
    ]
    text = "\n\n".join(textwrap.fill(each, 120, break_on_hyphens=False) for each in paragraphs)
    rows = "".join(f"| {reason} | {names('refused', reason)} |\n" for reason in reasons)
    return f"{text}\n\n| Reason | Families |\n|---|---|\n{rows}"


def _plain(reason):
    """Leaves out what tells one family's refusal from another's of the same kind."""
    reason = re.sub(r" \(.*", "", reason, flags=re.DOTALL)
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
    if any(kind in FAILURES for kind, _ in outcomes.values()):
        sys.exit(1)
    if args.write:
        PAGE.write_text(f"{PAGE.read_text().partition(HEADING)[0]}{HEADING}\n{section(outcomes)}")


if __name__ == "__main__":
    main()
