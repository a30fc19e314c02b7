"""Fail if a page of the built site, or the README, links to a local file or anchor that is not there."""

import re
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

SITE = Path("_docs").resolve()


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.links: list[str] = []
        self.anchors: set[str | None] = set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.links += [value for name, value in attrs if name in ("href", "src") and value]
        self.anchors |= {value for name, value in attrs if name == "id"}


def is_broken(link: str, source: Path) -> bool:
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return False
    target = (source.parent / unquote(url.path)).resolve() if url.path else source
    anchor = unquote(url.fragment)
    return not target.exists() or bool(anchor and target in pages and anchor not in pages[target].anchors)


pages = {path: Page(path) for path in SITE.rglob("*.html")}
readme = Path("README.md").resolve()
links = [(link, path) for path, page in pages.items() for link in page.links]
links += [(link, readme) for link in re.findall(r"\]\(([^)]+)\)", readme.read_text(encoding="utf-8"))]
broken = sorted({f"{source}: {link}" for link, source in links if is_broken(link, source)})
listed = {SITE / f"{name}.html" for name in re.findall(r"(\S+)\.ipynb", Path("nbs/sidebar.yml").read_text())}
strays = sorted(f"{path}: is in only one of the site and the sidebar" for path in listed ^ set(pages))
if broken or strays:
    sys.exit("\n".join([*broken, *strays]))
print(f"{len(links)} links on {len(pages)} pages, none broken")
