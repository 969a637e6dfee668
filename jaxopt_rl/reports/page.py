"""The report as one HTML file, with its images inside and no script."""

import base64
from collections.abc import Mapping
from typing import Any

import pandas as pd

from .text import for_html, printable

_HEAD = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Regret report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc; }
p { color: #444; max-width: 50rem; }
nav a { margin-right: 1rem; color: #005a8e; white-space: nowrap; }
img { display: block; max-width: 100%; margin: 1.5rem 0; }
.scroll { overflow-x: auto; margin-bottom: 1.2rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
h4 { margin: 1.2rem 0.7rem 0.3rem; overflow-wrap: anywhere; }
th, td { padding: 0.2rem 0.7rem; text-align: right; white-space: nowrap; }
th:first-child, td:first-child, .facts td { text-align: left; }
td:first-child, .facts td { white-space: normal; overflow-wrap: anywhere; min-width: 11rem; }
thead th { border-top: 2px solid #333; border-bottom: 1px solid #333; }
tbody tr:nth-child(even) { background: #f3f4f6; }
</style>
</head>
"""


def page(subtitle: str, sections: Mapping[str, list[str]]) -> str:
    """The whole document. `sections` maps each heading to pieces of HTML."""
    links = [f'<a href="#s{i}">{for_html(name)}</a>' for i, name in enumerate(sections)]
    body = ["<h1>Regret report</h1>", paragraph(subtitle), f"<nav>{' '.join(links)}</nav>"]
    for i, (name, pieces) in enumerate(sections.items()):
        body += [f'<h2 id="s{i}">{for_html(name)}</h2>', *pieces]
    return "\n".join([f"{_HEAD}<body>", *body, "</body>\n</html>\n"])


def heading(words: str) -> str:
    return f"<h3>{for_html(words)}</h3>"


def paragraph(words: str) -> str:
    return f"<p>{for_html(words)}</p>"


def image(png: bytes, description: str, width: int) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{for_html(description)}" width="{width}" src="{source}">'


def facts(title: str, values: Mapping[Any, Any]) -> str:
    rows = pd.DataFrame(values.items()).map(lambda cell: printable(str(cell)))
    table = rows.to_html(header=False, index=False, border=0, classes="facts")
    return f'<h4>{for_html(title)}</h4>\n<div class="scroll">{table}</div>'
