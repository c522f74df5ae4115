"""Programs are written against these names. A line of data/public_api.txt may gain an optional
parameter, and new lines may be added; nothing else may change."""

import argparse
import dataclasses
import importlib
import inspect
import re

from support import RELEASE, ROOT

MODULES = ["", ".cluster", ".launch", ".ps", ".rendezvous", ".testing"]
MADE_BY_THE_LIBRARY = {
    *("Checkpoint", "Client", "Group", "Optimizer", "Pending", "Request", "SavedTable"),
    "SendRequest",
}
NO_SIGNATURE = {
    "rolemaker.rendezvous.RendezvousHandlerCreator",
    "rolemaker.rendezvous.rendezvous_handler_registry",
}


def public_objects():
    for module in (importlib.import_module("rolemaker" + name) for name in MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def own_members(cls):
    """Without those that a public base class, or Python, gives it. Requests list theirs."""
    listed, members = [value for _, value in public_objects()], {}
    for base in cls.__mro__:
        if base is not cls and base in listed and base.__name__ != "Request":
            break
        if base.__module__.startswith("rolemaker"):
            members = {
                name: value for name, value in vars(base).items() if name[0] != "_"
            } | members
    return members.items()


def signature(function):
    def show(parameter):
        default = parameter.default
        is_plain = default is parameter.empty or isinstance(
            default, str | int | float | tuple | None
        )
        return parameter.replace(annotation=parameter.empty, default=default if is_plain else ...)

    return str(inspect.Signature(list(map(show, inspect.signature(function).parameters.values()))))


def public_lines():
    for name, value in public_objects():
        if name in NO_SIGNATURE:
            yield name
            continue
        is_bare = value.__name__ in MADE_BY_THE_LIBRARY or name.endswith("Error")
        yield name + ("" if is_bare else signature(value))
        for member, item in sorted(own_members(value)) if inspect.isclass(value) else ():
            if inspect.isfunction(item):
                yield f"{name}.{member}{signature(item)}"
            elif not dataclasses.is_dataclass(value) or isinstance(item, property):
                yield f"{name}.{member}"


def test_signatures_are_pinned():
    assert list(public_lines()) == (ROOT / "tests/data/public_api.txt").read_text().splitlines()


def parameters(line):
    """A pinned line's name, the parameters that have a position, and the others."""
    name, _, listed = line.removesuffix(")").partition("(")
    items = list(filter(None, re.split(r", (?![^()]*\))", listed)))
    star = next((at for at, item in enumerate(items) if item[0] == "*"), len(items))
    return name, items[:star], set(items[star:]) - {"*"}


def test_every_call_of_the_first_release_still_binds():
    today = {name: rest for name, *rest in map(parameters, public_lines())}
    for line in (RELEASE / "public_api.txt").read_text().splitlines():
        name, positional, keywords = parameters(line)
        now_positional, now_keywords = today[name]
        now = {*now_positional, *now_keywords}
        assert now_positional[: len(positional)] == positional, line
        assert keywords <= now, line
        assert all("=" in item or "*" in item for item in now - {*positional, *keywords}), line


def test_every_option_of_the_first_release_is_still_there():
    for command, flag in map(str.split, (RELEASE / "flags.txt").read_text().splitlines()):
        parser = argparse.ArgumentParser()
        importlib.import_module(f"rolemaker.cli.{command}").add_arguments(parser)
        assert flag in parser._option_string_actions, command


def test_each_public_name_has_a_docstring():
    undocumented = []
    for name, value in public_objects():
        if name in NO_SIGNATURE:
            continue
        members = own_members(value) if inspect.isclass(value) else ()
        undocumented += [name] * (
            not value.__doc__ or value.__doc__.startswith(value.__name__ + "(")
        )
        undocumented += [
            f"{name}.{member}"
            for member, item in members
            if (inspect.isfunction(item) or isinstance(item, property))
            and not inspect.getdoc(getattr(value, member))
        ]
    assert undocumented == []
