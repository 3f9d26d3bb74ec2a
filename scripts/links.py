"""Find links between pages, HTML or Markdown, that lead to no file or no heading."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

_CODE = re.compile(r"^ *(```+).*?^ *\1$|<script\b.*?</script>", re.M | re.S)


@cache
def _prose(page: Path) -> str:
    return _CODE.sub("", page.read_text("utf-8"))


def _links(page: Path) -> list[str]:
    links = re.findall(r'<\w[^<>]*\b(?:href|src)="([^"]+)"', _prose(page))
    return links + (re.findall(r"\]\(([^)\s]+)\)", _prose(page)) if page.suffix == ".md" else [])


def _anchors(page: Path) -> list[str]:
    if page.suffix == ".html":
        return re.findall(r'\bid="([^"]+)"', _prose(page))
    return list(map(github_anchor, re.findall(r"^#+ (.*)", _prose(page), re.M)))


def github_anchor(heading: str) -> str:
    "What GitHub calls a heading in a link."
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def broken_links(pages: Iterable[Path]) -> list[str]:
    "Each broken link, after its page. Links to other sites are not followed."
    broken = []
    for page in pages:
        for link in _links(page):
            url = urlsplit(link)
            if url.scheme or url.netloc:
                continue
            target = page.parent / unquote(url.path) if url.path else page
            if not target.exists() or (url.fragment and url.fragment not in _anchors(target)):
                broken.append(f"{page}: {link}")
    return broken
