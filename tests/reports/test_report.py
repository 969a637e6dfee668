import base64
import csv
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import jaxopt_rl as rl
from jaxopt_rl.cli.commands import app
from jaxopt_rl.reports import tables, text
from jaxopt_rl.reports.report import publish, write_report, write_summary
from tests.reports.datasets import (
    AWKWARD,
    dataset,
    finals,
    grid,
    noisy,
    with_array,
    with_diagnostics,
)

RELEASED = Path(__file__).parents[1] / "released"
FIGURES = ["regret", "regret_log", "regret_tuned", "regret_bound", "distribution", "by_agent_scale"]
FIGURES += ["measure_widths", "distribution_widths", "measure_..%2F%3Cb%3E%24x%24"]
TABLES = ["summary", "tuned", "measures", "tuned_measures"]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A folder and terminal table, with awkward labels and a NaN that tuning would drop."""
    agents = ["a:scale=0.1", "a:scale=1", *AWKWARD]
    options = {"agent_name": ["a", "a", *AWKWARD], "agent_scale": [0.1, 1] + [np.nan] * 8}
    data = with_diagnostics(noisy(1, 10, 4, 3, agents=agents, envs=["@<i>_$"], **options))
    data.regret[0, 0, 0, -1] = np.nan
    data.attrs["note"] = "<script>"
    folder = tmp_path_factory.mktemp("report") / "new"
    name = "../<b>$x$"
    return folder, write_report(with_array(data, name), folder, variables=["widths", name])


def names(folder):
    return {path.name for path in folder.iterdir()} - {".report.json"}


@pytest.mark.slow
def test_every_file_is_written(report):
    folder, _ = report
    expected = {f"{name}.{suffix}" for name in FIGURES for suffix in ("png", "pdf")}
    expected |= {f"{name}.{suffix}" for name in TABLES for suffix in ("csv", "tex")}
    assert names(folder) == expected | {"report.html"}
    pdf = (folder / "regret.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def test_the_page_is_self_contained_and_labels_stay_text(report):
    folder, _ = report
    page = Page((folder / "report.html").read_text(encoding="utf-8"))
    assert not page.tags & {"b", "i", "script"}
    assert {*AWKWARD[:-1], "<script>"} <= set(page.texts)
    assert all(link.startswith(("#", "data:")) for link in page.links)
    images = {base64.b64decode(link.split(",")[1]) for link in page.links if "image/png" in link}
    assert images == {(folder / f"{name}.png").read_bytes() for name in FIGURES}


def test_no_cell_of_the_csv_is_a_formula(report):
    rows = read_rows(report[0] / "summary.csv")
    assert [row["agent"] for row in rows[2:6]] == ["<b>", "'=1+1", "50%_a", "$x"]
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row.values())
    assert (rows[0]["mean"], rows[0]["remark"]) == ("", "NaN in 1 seed")


def test_the_best_scale_is_reported_on_held_out_seeds_with_its_nan(report):
    folder, printed = report
    row = pd.read_csv(folder / "tuned.csv").iloc[0]
    assert (row["agent"], row["agent_scale"], row["seeds"]) == ("a", 1, 2)
    assert row["mean"] == pytest.approx(noisy(1, 10, 4, 3).regret[0, 1, 2:, -1].mean().item())
    assert "NaN in 1 seed" in printed and "\x1b" not in printed
    assert "without a:scale=0.1 (NaN in 1 seed)" in " ".join(printed.split())
    assert "extend it to larger values" in (folder / "report.html").read_text(encoding="utf-8")


def test_measures_are_tabulated(report):
    table = pd.read_csv(report[0] / "measures.csv").query("agent == 'a:scale=1'")
    mean = noisy(1, 10, 4, 3).regret[0, 1, :, -1].mean().item()
    np.testing.assert_allclose(table["mean"], [3 * mean, mean, 2 * mean, np.nan], rtol=1e-6)
    assert "mean widths" in Page((report[0] / "report.html").read_text(encoding="utf-8")).texts


def test_every_swept_option_is_tuned_unless_some_are_named(tmp_path, figures):
    means = np.array([4, 2, 1, 3])[None, :, None].repeat(2, -1)
    data = finals(means, **grid("a", delta=[1, 2], bonus=["x", "y"]))
    write_report(data, tmp_path)
    tuned = pd.read_csv(tmp_path / "tuned.csv")
    assert tuned[["agent", "agent_delta", "agent_bonus"]].values.tolist() == [["a", 2, "x"]]
    write_report(data, tmp_path, over=["bonus"])
    assert pd.read_csv(tmp_path / "tuned.csv")["agent_bonus"].tolist() == ["y", "x"]


def test_algorithms_under_labels_of_their_own_are_not_tuned_into_one(tmp_path, figures):
    data = noisy(1, 2, 2, 1, agents=["L1", "KL"], agent_name=["U", "U"], agent_set=["l1", "kl"])
    write_report(data, tmp_path)
    assert "tuned.csv" not in names(tmp_path)


def test_the_commands_flags(tmp_path, figures, monkeypatch):
    data = finals([[[1, 10, 1, 10], [2, 20, 2, 20]]], **grid("a", scale=[1, 2]))
    data = data.assign(gain=2 * data.regret, other=data.regret, third=data.regret)
    monkeypatch.setattr(rl, "load_results", lambda folder: data)
    flags = "--by gain --maximize --over scale --variable other --band quantiles --width 3.25"
    arguments = ["report", str(tmp_path), *flags.split(), "--label=a=$A$", "--color=a=red"]
    printed = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert "on 2 seeds, for the highest mean gain" in printed
    means = pd.read_csv(tmp_path / "tuned_measures.csv", index_col="variable")["mean"]
    assert means.to_dict() == {"other": 11, "gain": 22}
    assert "\n$A$ & 2 & " in (tmp_path / "tuned.tex").read_text(encoding="utf-8")
    assert {figure.get_figwidth() for figure in figures.values()} == {3.25}
    assert "measure_third" not in figures and "median" in figures["measure_gain"].get_suptitle()
    line = figures["regret_tuned"].axes[0].lines[0]
    assert (line.get_label(), line.get_color()) == ("$A$", "red")
    assert figures["by_agent_scale"].axes[0].lines[0].get_ydata().tolist() == [11, 22]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"by": "gain"}, "no 'gain'"),
        ({"by": "values"}, "extra dimension"),
        ({"variables": ["gain"]}, "no 'gain'"),
        ({"over": ["scael"]}, "Did you mean 'scale'"),
        ({"band": "std"}, "band='std'"),
        ({"width": np.nan}, "from 2 to 40"),
    ],
)
def test_a_refused_report_writes_nothing(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        write_report(with_array(noisy(1, 2, 2, 2, **grid("a", scale=[1, 2]))), tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["paused", "finished", "every_agent"])
def test_what_the_first_release_stored_still_reports(name, tmp_path, figures):
    data = rl.load_results(RELEASED / name)
    write_report(data, tmp_path)
    expected = data.regret.values[..., -1].mean(-1).ravel()
    np.testing.assert_allclose(pd.read_csv(tmp_path / "summary.csv")["mean"], expected, rtol=1e-5)


def test_an_earlier_report_goes_and_the_users_files_stay(tmp_path, figures):
    write_report(noisy(1, 4, 2, 2, **grid("a", scale=[1, 2], delta=[1, 2])), tmp_path)
    shutil.copy(tmp_path / "by_agent_scale.png", tmp_path / "by_agent_scale_old.png")
    (tmp_path / "tuned.tex").write_text("edited")
    (tmp_path / "notes.png").write_text("mine")
    write_report(noisy(1, 1, 2, 2), tmp_path)
    new = {"regret.png", "regret_log.png", "distribution.png", "summary.csv", "summary.tex"}
    users = {"by_agent_scale_old.png", "tuned.tex", "notes.png"}
    assert names(tmp_path) == new | users | {"report.html"}


def test_a_run_removes_the_report_only_if_the_results_changed(tmp_path, figures):
    data = noisy(1, 1, 2, 2)
    write_report(data, tmp_path)
    before = names(tmp_path)
    write_summary(data, tmp_path)
    assert names(tmp_path) == before
    write_summary(data.assign(regret=2 * data.regret), tmp_path)
    assert names(tmp_path) == {"summary.csv", "regret.png"}


@pytest.mark.parametrize("record", ["", "[]", '{"results": 1, "files": 2}'])
def test_a_damaged_record_removes_nothing(tmp_path, figures, record):
    (tmp_path / ".report.json").write_text(record)
    (tmp_path / "tuned.csv").write_text("whose?")
    write_report(noisy(1, 1, 2, 2), tmp_path)
    assert (tmp_path / "tuned.csv").read_text() == "whose?"


def test_latex_worked_by_hand():
    data = finals([[[11, 22, 33], [10, 20, 30]]], agents=["a_1", "b:k=1%"], episodes=[2000])
    table = rl.summary(data).drop(columns=["q05", "q95", "exponent"])
    lines = rl.to_latex(table, labels={"b": r"$\chi^2$ & co"}).splitlines()
    assert [line for line in lines if not line.startswith("%")] == [
        r"\begin{tabular}{lrrr}",
        r"\toprule",
        r"\multicolumn{4}{l}{env0: 2,000 episodes, 3 seeds} \\",
        r"agent & mean regret & median & above best \\",
        r"\midrule",
        r"a\_1 & 22 $\pm$ 27 & 22.0 & 2.0 $\pm$ 2.5 \\",
        r"$\chi^2$ \& co & 20 $\pm$ 25 & 20.0 & best \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    assert rl.to_latex(table.set_index(["env", "agent"])) == rl.to_latex(table)
    assert "a\\_1 & 22.0 \\\\" in rl.to_latex(table[["agent", "mean"]][:1], labels={"b": "B"})


def test_latex_tells_undefined_from_broken_and_writes_a_minus_sign():
    data = with_diagnostics(finals([[[1, 2], [1, np.nan], [1, 2]]]))
    rows = rl.to_latex(rl.summary(data, "martingale")).splitlines()[-5:-2]
    expected = ["$-$1.00 $\\pm$ 0", "NaN in 1 seed", "undefined"]
    assert [row.split(" & ")[1] for row in rows] == expected


def test_latex_refusals():
    data = noisy(1, 2, 2, 2)
    table = rl.summary(data)
    for bad, cause in (data, "not a Dataset"), (table[:0], "no rows"), (table[["mean"]], "'agent'"):
        with pytest.raises(ValueError, match=cause):
            rl.to_latex(bad)
    with pytest.raises(ValueError, match="Keep 'env'"):
        rl.to_latex(rl.summary(noisy(2, 1, 2, 2))[["agent", "mean"]])
    with pytest.raises(ValueError, match="Did you mean 'agent1'"):
        rl.to_latex(table, labels={"agnt1": "A"})


def test_latex_escapes(report):
    source = (report[0] / "summary.tex").read_text(encoding="utf-8")
    for cell in (r"\textless{}b\textgreater{}", r"50\%\_a", r"\$x", r"{[}$\varepsilon${]}-{}-{*}"):
        assert f"\n{cell} & " in source


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(report, tmp_path):
    body = "\n".join((report[0] / f"{name}.tex").read_text(encoding="utf-8") for name in TABLES)
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{body}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stdout


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_labels_as_text_and_decodes_every_image(report, tmp_path):
    probe = """<script>onload = () => { document.body.textContent = [
        [...document.images].filter(image => image.naturalWidth > 0).length,
        [...document.querySelectorAll("td")].some(cell => cell.innerText == "<b>"),
        document.documentElement.scrollWidth <= innerWidth].join(" ") }</script>"""
    copy = tmp_path / "page.html"
    copy.write_bytes((report[0] / "report.html").read_bytes() + probe.encode())
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    command = ["chromium", "--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--window-size=500,800", "--dump-dom"]
    done = subprocess.run([*command, copy.as_uri()], capture_output=True, text=True, timeout=120)
    assert f"<body>{len(FIGURES)} true true</body>" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("value", "seeds"), [(0, 1), (np.nan, 2)])
def test_a_report_of_one_record_with_nothing_to_draw(tmp_path, value, seeds):
    data = dataset(np.full((1, 1, seeds, 1), value)).sel(env="env0", agent="agent0")
    printed = write_report(data, tmp_path)
    assert ("One seed gives no interval" in printed) == (seeds == 1)
    assert ("NaN in 2 seeds" in printed) == (seeds == 2)
    assert read_rows(tmp_path / "summary.csv")[0]["mean_margin"] == ""


def test_the_summary_worked_by_hand(tmp_path):
    data = finals([[[11, 22, 33], [10, 20, 30]]], agents=["slow", "fast"], episodes=[2000])
    lines = write_summary(data, tmp_path).splitlines()
    assert lines[0] == "env0: 2,000 episodes, 3 seeds"
    assert [re.split(" {2,}", line) for line in lines[2:4]] == [
        ["slow", "22 ± 27", "12.1", "22.0", "31.9", "2.0 ± 2.5"],
        ["fast", "20 ± 25", "11.0", "20.0", "29.0", "best"],
    ]
    assert names(tmp_path) == {"summary.csv", "regret.png"}
    assert pd.read_csv(tmp_path / "summary.csv")["mean"].tolist() == [22, 20]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(max_size=150) | st.text("ab", min_size=70, max_size=150), min_size=1))
def test_any_label_fits_the_terminal_and_stays_text(labels):
    rows = [[label, "1,234,567 ± 12,345"] for label in labels]
    table = tables.Table(labels[0], pd.DataFrame(rows, columns=["agent", "mean"]))
    lines = tables.terminal([table], []).split("\n")
    assert max(map(len, lines)) <= 100
    assert sum(line.endswith("1,234,567 ± 12,345") for line in lines) == len(labels)
    tags = Page(tables.html([table])).tags
    assert tags == {"div", "table", "h4", "thead", "tbody", "tr", "th", "td"}


@pytest.mark.parametrize(
    ("mean", "margin", "expected"),
    [
        (2240.123, 0.044, "2,240.123 ± 0.044"),
        (1234567.8, 321.4, "1,234,568 ± 321"),
        (605.4, 0, "605 ± 0"),
        (2e-7, 3e-8, "2.00e-07 ± 3.0e-08"),
        (0.98765432, 2e-6, "0.9876543 ± 2.0e-06"),
        (3.14159, np.nan, "3.14"),
    ],
)
def test_rounding_follows_the_margin(mean, margin, expected):
    assert text.with_margin(mean, margin) == expected


def test_a_users_file_under_one_of_our_names_is_kept(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.warns(UserWarning, match=r"kept as summary\.csv\.old"):
        publish(tmp_path, {"summary.csv": b"first"}, "a", whole=False)
    publish(tmp_path, {"summary.csv": b"second"}, "b", whole=False)
    kept = {path.name: path.read_text() for path in tmp_path.glob("summary*")}
    assert kept == {"summary.csv": "second", "summary.csv.old": "mine"}
