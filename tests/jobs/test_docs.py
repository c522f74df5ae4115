"""The manual's Python snippets run, as do the first release's, and its links lead somewhere."""

import re
import sys

import pytest
from support import RELEASE, ROOT, execute, mpirun, succeeded

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


SNIPPETS = {
    f"{page.stem}-{at}": code for page in PAGES for at, code in enumerate(blocks(page, "python"))
}
SNIPPETS |= {
    f"released-{path.stem}": path.read_text()
    for path in sorted(RELEASE.glob("snippets/*.py"))
    if path.read_text() not in SNIPPETS.values()
}


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippets(tmp_path, name):
    script = tmp_path / "job.py"
    script.write_text(SNIPPETS[name])
    if "import torch" in SNIPPETS[name]:
        pytest.importorskip("torch")
    is_job = re.search(r"rolemaker\.init\(|Symmetric", SNIPPETS[name])
    if not (is_job and "import torch" in SNIPPETS[name]):  # which is slow to import
        succeeded(execute([sys.executable, script], timeout=200))
    if is_job:
        succeeded(mpirun(4 if "server:" in SNIPPETS[name] else 2, script, timeout=200))


def test_the_readme_shows_real_output(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(SNIPPETS["README-0"])
    shown = blocks(PAGES[0], "console")[0]
    assert f"$ mpirun -n 8 python job.py\n{succeeded(mpirun(8, script))}$" in shown
    assert shown.endswith(f"$ python job.py\n{succeeded(execute([sys.executable, script]))}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
