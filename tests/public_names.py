"""Lists what programs are written against. `python -m tests.public_names` writes it to public_names.txt."""

import argparse
import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import torch
from pydantic import BaseModel

import monitor
from monitor.board.routes import QUESTIONS
from monitor.cli.main import COMMANDS
from monitor.rules import RULES
from monitor.stats import STATISTICS
from tests.harness import TINY, events_in, gpt

PINNED = Path(__file__).with_suffix(".txt")


def arguments_of(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in parameters
    ]
    return str(inspect.Signature(bare)).replace("=0", "=")


def python_names():
    for name in monitor.__all__:
        value = getattr(monitor, name)
        if not inspect.isclass(value):
            yield f"{name}{arguments_of(value)}"
            continue
        own = [each for each in value.__mro__ if each.__module__.startswith("monitor.")]
        has_constructor = any("__init__" in vars(each) for each in own)
        yield name + (arguments_of(value.__init__) if has_constructor else "")
        yield from (
            f"{name}.{each.name}" for each in (dataclasses.fields(value) if dataclasses.is_dataclass(value) else ())
        )
        for key in {key for each in own for key in vars(each) if not key.startswith(("_", "model_"))}:
            member = getattr(value, key, None)
            yield f"{name}.{key}{arguments_of(member) if inspect.isroutine(member) else ''}"


def config_keys(section=monitor.Config, path=""):
    for name, field in section.model_fields.items():
        yield path + name
        for kind in (field.annotation, *getattr(field.annotation, "__args__", ())):
            if isinstance(kind, type(BaseModel)):
                yield from config_keys(kind, f"{path}{name}.")


def flags_of(parser, command):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from flags_of(inner, f"{command} {name}")
        elif action.dest != "help":
            choices = f" {','.join(map(str, action.choices))}" if action.choices else ""
            yield from (f"{command} {each}{choices}" for each in action.option_strings or [action.dest.upper()])


def flags():
    for command in COMMANDS:
        import_module(f"monitor.cli.{command}").add_arguments(parser := argparse.ArgumentParser())
        yield from flags_of(parser, command)


def recorded(folder):
    """A tag with a name after its kind and statistic stands for all such."""
    model, optimizer = gpt.build(TINY)
    scaler, config = torch.amp.GradScaler("cpu"), {"preset": "full", "gradients": {"applied": True}}
    with monitor.TrainerMon(config, output_dir=folder, strict=True).monitor(model, optimizer) as mon:
        for _, batch in zip(range(51), gpt.batches(TINY), strict=False):
            optimizer.zero_grad()
            mon.watch("loss", loss := gpt.loss_of(model, batch))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    for tag in (each.tag for event in events_in(Path(folder, "rank0")) for each in event.summary.value):
        yield f"tag {tag.partition('/')[0]}/" if "." in tag.partition("/")[0] else f"tag {tag}"
    run = monitor.open_run(folder)
    for table in ("stats", "scalars", "collectives", "signals", "notes", "gaps"):
        yield from (f"column {table}.{name}" for name in getattr(run, table)().column_names)


def public_names(folder):
    names = {f"python {each}" for each in python_names()} | {f"config {each}" for each in config_keys()}
    names |= {f"command {each}" for each in flags()} | {f"route {each}" for each in QUESTIONS}
    return (
        names | {f"rule {each}" for each in RULES} | {f"statistic {each}" for each in STATISTICS} | {*recorded(folder)}
    )


if __name__ == "__main__":
    import tempfile

    with tempfile.TemporaryDirectory() as temporary:
        PINNED.write_text("".join(f"{each}\n" for each in sorted(public_names(temporary))))
