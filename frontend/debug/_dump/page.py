"""Every stage in one page, which needs no other file."""

from __future__ import annotations

import json
from importlib import resources

from gradkiln.debug._dump.data import stage_data
from gradkiln.debug._dump.stages import Stages


def format_page(stages: Stages, first: str) -> str:
    """Return the viewer, opened at the stage `first`."""

    def part(name: str) -> str:
        return resources.files(__package__).joinpath("viewer", name).read_text(encoding="utf-8")

    data = {
        "title": stages.title,
        "first": first,
        "symbols": stages.symbols,
        "stages": [stage_data(stages, stage) for stage in stages.names],
    }
    # Without a `<`, nothing in the data can end its element. The script shows it only as text.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    script = "\n".join(part(f"{name}.js") for name in ("nesting", "folding", "layout", "drawing", "panels", "main"))
    page = part("page.html").replace("/* style */", part("style.css")).replace("/* script */", script)
    return page.replace("/* data */", text)
