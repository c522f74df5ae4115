"""Each case prints one line: its name, and its result or the built-in kind of its error."""

import json
import os


def case(name, function, **variables):
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        result = function()
    except Exception as error:
        kinds = [kind for kind in type(error).__mro__ if kind.__module__ == "builtins"]
        result = f"raises {kinds[0].__name__}"
    finally:
        for key in variables.keys() - before.keys():
            del os.environ[key]
        os.environ.update(before)
    os.write(1, f"\nCASE {json.dumps([name, result], default=_plain)}\n".encode())


def _plain(value):
    return value.tolist() if hasattr(value, "tolist") else value.decode()
