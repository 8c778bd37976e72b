"""MkDocs hooks that bring into the site what the pages link to outside docs/, so that the same links work in both."""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
ROOT_PAGES = {"index.md": ROOT / "README.md", "changelog.md": ROOT / "CHANGELOG.md"}
LINK = re.compile(r"(?<=\]\()(?!\w+://)[^)#\s]+")


def _address(path: Path) -> str:
    """Return where a file of the repository is in the site. A script becomes a page, and a notebook a download."""
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    source = f"source/{path.relative_to(ROOT)}{'' if path.suffix == '.ipynb' else '.md'}"
    return next((address for address, page in ROOT_PAGES.items() if page == path), source)


def _content(path: Path) -> str:
    text = path.read_text("utf-8")
    if path.suffix in (".md", ".ipynb"):
        return text
    return f"---\nsearch:\n  exclude: true\n---\n# `{path.relative_to(ROOT)}`\n\n````{path.suffix[1:]}\n{text}````\n"


def on_files(files: Files, config: Any) -> Files:
    pages = [*ROOT_PAGES.values(), *DOCS.rglob("*.md")]
    linked = {(page.parent / link).resolve() for page in pages for link in LINK.findall(page.read_text("utf-8"))}
    for path in sorted({*ROOT_PAGES.values(), *linked}):
        if not path.is_relative_to(DOCS):
            files.append(File.generated(config, _address(path), content=_content(path)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    address = Path(page.file.src_uri)
    if address.is_relative_to("source"):
        return markdown
    folder = ROOT_PAGES.get(str(address), DOCS / address).parent
    return LINK.sub(lambda link: os.path.relpath(_address((folder / link[0]).resolve()), address.parent), markdown)
