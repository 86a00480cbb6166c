"""What `trainermon memory` estimates: a function in a file, or a model from its Hugging Face config."""

from __future__ import annotations

import inspect
import json
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from monitor.config.files import MAX_BYTES, TOO_LARGE
from monitor.memory.errors import EstimateError
from monitor.notes import did_you_mean, quoted

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adafactor": torch.optim.Adafactor,
}
DEFAULT_SEQUENCE = 2048
MAX_LAYERS = 2000
_MICRO_BATCH = "micro_batch"


@dataclass(frozen=True)
class Subject:
    #: Gives `build` and `train_step` for a micro-batch.
    functions: Callable[[int | None], tuple[Callable[[], Any], Callable[[Any, Any], object]]]
    #: None if it cannot be set.
    micro_batch: int | None
    note: str = ""


def from_script(path: Path, name: str, step_name: str) -> Subject:
    if not path.is_file():
        raise EstimateError(f"there is no file {quoted(path)}.")
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [str(path)]
    script = runpy.run_path(str(path), run_name=path.stem)
    functions = {key: each for key, each in script.items() if callable(each)}
    for wanted, form in ((name, "()"), (step_name, "(model, optimizer)")):
        if wanted not in functions:
            raise EstimateError(f"{path} has no function {wanted}{form}.{did_you_mean(wanted, functions)}")
    pair = functions[name], functions[step_name]
    parameters = [inspect.signature(each).parameters.get(_MICRO_BATCH) for each in pair]
    defaults = [each.default if type(each.default) is int else 1 for each in parameters if each is not None]

    def for_batch(size: int | None) -> Any:
        return tuple(
            partial(each, micro_batch=size) if takes else each for each, takes in zip(pair, parameters, strict=True)
        )

    return Subject(for_batch, defaults[0] if defaults else None)


def from_hugging_face(
    path: Path, sequence: int | None, optimizer: str, dtype: torch.dtype, attention: str | None
) -> Subject:
    try:
        import transformers
    except ImportError:
        raise EstimateError("a config.json needs Hugging Face's library: pip install transformers.") from None
    fields = _read(path)
    if (kind := fields.pop("model_type", None)) not in list(transformers.CONFIG_MAPPING):
        raise EstimateError(
            f"{path}: transformers {transformers.__version__} knows no model_type {quoted(kind or '')}. For a model "
            "with code of its own, give file.py:function."
        )
    # Before the config is built, which may make a list as long.
    if _most_layers(fields) > MAX_LAYERS:
        raise EstimateError(f"{path} has more than {MAX_LAYERS:,} layers.")
    try:
        config: Any = transformers.CONFIG_MAPPING[kind].from_dict(fields)
    except Exception as error:
        raise EstimateError(f"{path}: {' '.join(str(error).split())}") from None
    text = config.get_text_config()
    text.use_cache = config.use_cache = False
    length = sequence or min(DEFAULT_SEQUENCE, getattr(text, "max_position_embeddings", None) or DEFAULT_SEQUENCE)
    auto, make_batch = _task(transformers, config, length)

    def build() -> tuple[Any, torch.optim.Optimizer]:
        model = auto.from_config(config, dtype=dtype, attn_implementation=attention).train()
        return model, OPTIMIZERS[optimizer](model.parameters())

    def train_step(model: Any, optimizer: torch.optim.Optimizer, micro_batch: int) -> None:
        model(**make_batch(micro_batch)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    data = "images" if "Image" in auto.__name__ else f"sequences of {length:,} tokens"
    weights = str(dtype).removeprefix("torch.")
    note = f"The step trains {auto.__name__} on {data}, with {weights} weights, clipping and {optimizer}."
    return Subject(lambda size: (build, partial(train_step, micro_batch=size or 1)), 1, note)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        fields = None if len(content) > MAX_BYTES else json.loads(content)
    except OSError as error:
        raise EstimateError(f"{quoted(path)} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise EstimateError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(fields, dict) or "model_type" not in fields:
        problem = TOO_LARGE if len(content) > MAX_BYTES else "has no model_type, so it is not a model's config.json."
        raise EstimateError(f"{path} {problem}")
    return fields


def _most_layers(fields: dict[str, Any]) -> int:
    parts = [fields, *(each for each in fields.values() if isinstance(each, dict))]
    counts = [value for part in parts for key, value in part.items() if key.endswith(("layer", "layers"))]
    return max((each for each in counts if isinstance(each, int)), default=0)


def _task(transformers: Any, config: Any, length: int) -> tuple[Any, Callable[[int], dict[str, torch.Tensor]]]:
    def tokens(size: int) -> dict[str, torch.Tensor]:
        # Never 0, which models take for padding, and look for in the batch.
        ids = torch.full((size, length), config.get_text_config().vocab_size // 2)
        return {"input_ids": ids, "labels": ids}

    def images(size: int) -> dict[str, torch.Tensor]:
        side = getattr(config, "image_size", 224)
        shape = size, config.num_channels, *((side, side) if isinstance(side, int) else side)
        return {"pixel_values": torch.empty(shape), "labels": torch.zeros(size, dtype=torch.long)}

    # An encoder has a causal form too, which is not how it is trained.
    tasks = [("SEQ_TO_SEQ_CAUSAL_LM", "Seq2SeqLM"), ("MASKED_LM", "MaskedLM"), ("CAUSAL_LM", "CausalLM")]
    for mapping, name in [*tasks, ("IMAGE_CLASSIFICATION", "ImageClassification")]:
        if type(config) in getattr(transformers, f"MODEL_FOR_{mapping}_MAPPING"):
            return getattr(transformers, f"AutoModelFor{name}"), images if "Image" in name else tokens
    raise EstimateError(f"{quoted(config.model_type)} is no language model or image classifier. Give file.py:function.")
