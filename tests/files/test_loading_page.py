"""docs/loading.md runs as it stands."""

import re
from pathlib import Path

import jaxopt_rl as rl
from jaxopt_rl.files.api import READERS
from tests.support import ROOT

PAGE = (ROOT / "docs" / "loading.md").read_text()


def test_the_new_reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S)), names)
    monkeypatch.setitem(READERS, ".json", names["read"])
    Path("m.json").write_text("[[0, 0, 0, 1, 1], [0, 1, 1, 1, 0], [1, 0, 1, 1, 5]]")
    assert rl.solve(rl.load_mdp("m.json", horizon=3)).value == 10
    assert rl.solve(rl.load_mdp("m.json", horizon=3, initial=1, costs=True)).value == -15


def test_the_modules_that_it_names_exist():
    paths = re.findall(r"`((?:files|mdp)/[\w/]+\.py)`", PAGE)
    assert paths and [x for x in paths if not (ROOT / "jaxopt_rl" / x).exists()] == []
