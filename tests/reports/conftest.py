import pytest

from jaxopt_rl.reports import page


@pytest.fixture
def figures(monkeypatch):
    """Keeps a report's figures by name in place of rendering them, which is slow."""
    kept = {}

    def keep(self, figure, name):
        kept[name] = figure
        self.files[f"{name}.png"] = name.encode()
        return ""

    monkeypatch.setattr(page.Report, "figure", keep)
    return kept
