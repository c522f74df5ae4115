"""Running a program of data/originals as it is, and again with only its imports changed."""

import json
import re
import shutil

from support import ROOT, succeeded

ORIGINALS = ROOT / "tests/data/originals"
_IMPORTS = {
    r"from paddle\S+ import role_maker as (\w+)": r"import rolemaker as \1",
    r"from paddle\S+ import role_maker$": "import rolemaker as role_maker",
    r"from paddle\S+ import (ProcessContext|CollectiveL)": r"from rolemaker.launch import \1",
    r"from torch.distributed.elastic.rendezvous ": "from rolemaker.rendezvous ",
}


def copies(folder):
    """The folders of the originals and of their ports."""
    theirs, ours = (shutil.copytree(ORIGINALS, folder / name) for name in ("theirs", "ours"))
    for path in ours.rglob("*.py"):
        text = path.read_text()
        for old, new in _IMPORTS.items():
            text = re.sub(f"(?m)^{old}", new, text)
        path.write_text(text)
    return theirs, ours


def cases_in(*texts):
    return dict(map(json.loads, re.findall(r"CASE (.*)", "\n".join(texts))))


def cases_of(*outcomes):
    return cases_in(*map(succeeded, outcomes))


def compare(theirs, ours, count, page="", differences=None):
    """``differences`` gives, by case, our result and the words of ``page`` that explain it."""
    differences = differences or {}
    expected = theirs | {name: result for name, (result, _) in differences.items()}
    odd = [name for name in expected | ours if ours.get(name) != expected.get(name)]
    assert not odd, "".join(f"\n{n}:\n  {expected.get(n)}\n  {ours.get(n)} (ours)" for n in odd)
    assert len(theirs) == count
    for name, (result, words) in differences.items():
        assert theirs[name] != result
        assert words in (ROOT / "docs" / page).read_text(), name
