"""The names that a release exports, with their arguments. To pin a release: `python tests/support/released.py > FILE`."""

import importlib
import inspect
import json
import pkgutil
import re

import fastai_distmetrics

# fastai calls these, and a callback may stop using any of them. Our own hooks are pinned like any other method.
EVENTS = importlib.import_module("fastai.callback.core").event


def arguments(func):
    """Each argument as it is written, without its annotation; `None` for what cannot be called."""
    if not callable(func):
        return None
    found, starred = [], False
    for p in inspect.signature(func).parameters.values():
        if p.kind is p.KEYWORD_ONLY and not starred:
            found.append("*")
        starred |= p.kind in (p.KEYWORD_ONLY, p.VAR_POSITIONAL)
        text = str(p.replace(annotation=p.empty))
        found.append(re.sub(r"<function (\w+) at \w+>|<Signals\.(\w+): \d+>|<\w+\.\w+: ('\w+')>", r"\1\2\3", text))
    return found


def members(cls):
    """The constructor and the public methods and properties that our code gives to `cls`."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fastai_distmetrics")]
    return sorted(
        {
            name
            for base in ours
            for name, value in vars(base).items()
            if (name == "__init__" or not (name.startswith("_") or hasattr(EVENTS, name)))
            and (inspect.isfunction(value) or isinstance(value, property | staticmethod))
        }
    )


def exported():
    for module in pkgutil.walk_packages(fastai_distmetrics.__path__, "fastai_distmetrics."):
        source = importlib.import_module(module.name)
        for name in getattr(source, "__all__", ()):
            path, value = f"{module.name.partition('.')[2]}:{name}", getattr(source, name)
            yield path, arguments(value) if inspect.isfunction(value) else None
            if inspect.isclass(value) and value.__module__ == module.name:
                yield from ((f"{path}.{member}", arguments(getattr(value, member))) for member in members(value))


def find(path):
    module, _, names = path.partition(":")
    found = importlib.import_module(f"fastai_distmetrics.{module}")
    for name in names.split("."):
        found = getattr(found, name)
    return found


def still_takes(old, new):
    """Whether every call that fitted the arguments `old` fits `new`, and means the same."""

    def split(names):
        end = next((i for i, name in enumerate(names) if name.startswith("*")), len(names))
        return names[:end], set(names[end:]) - {"*"}

    (old_ordered, old_named), (new_ordered, new_named) = split(old), split(new)
    added = (set(new_ordered) | new_named) - set(old)
    in_place = new_ordered[: len(old_ordered)] == old_ordered and old_named <= set(new)
    shifted = "*args" in old and new_ordered != old_ordered
    return in_place and not shifted and all("=" in name or name.startswith("*") for name in added)


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(path)}: {json.dumps(args)}" for path, args in exported()) + "\n}")
