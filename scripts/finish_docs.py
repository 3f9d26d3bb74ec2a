"""After nbdev-docs: settle the site's source links, write docs/ and the README, check all links."""

import base64
import hashlib
import json
import os
import re
import shutil
from pathlib import Path

from nbdev.config import nbpath2html

from scripts.links import broken_links, github_anchor
from scripts.pages import NBS, internal, notebooks

ROOT = NBS.parent
SITE, DOCS = ROOT / "_site", ROOT / "docs"
# On GitHub, contributors read these notebooks themselves, so they have no Markdown.
INTERNAL = {nbpath2html(notebook): NBS / notebook for notebook in internal()}
FOLDED_SOURCE = re.compile(r"<details[^>]*>\s*<summary>Source</summary>.*?\n</details>\n*", re.S)
SOURCE_LINK = re.compile(r'(?:<p>)?<a href="[./]*(blob/[^"]+)"([^>]*>source</a>)(?:</p>)?\n*')
TABLE_STYLE = re.compile(r"<style scoped>.*?</style>\n", re.S)  # GitHub would show it as text.
INLINE_PNG = re.compile(r'(?<=<img src=")data:image/png;base64,([^"]+)')
CODE_OR_LINK = re.compile(
    r'^ *(```+).*?^ *\1$|(?:(?<=\]\()|(?<=<img src="))(?![a-z]+:|#)([^)"\s]+)', re.M | re.S
)


def settle_source_links(page: Path) -> None:
    "Point a page's links to source code at REPOSITORY_URL, or remove them if that isn't set."
    url = os.environ.get("REPOSITORY_URL")
    replacement = rf'<p><a href="{url}/\1"\2</p>' if url else ""
    page.write_text(SOURCE_LINK.sub(replacement, page.read_text("utf-8")), "utf-8")


def markdown_path(page: Path) -> Path:
    "Where the repository keeps a page of the site, named relative to it."
    others = INTERNAL | {Path("index.html"): ROOT / "README.md"}
    return others.get(page, DOCS / page.with_suffix(".md"))


def relink(link: str, page: Path) -> str:
    "A link on `page`, as it must read in its Markdown. An image is copied along."
    link, mark, anchor = link.partition("#")
    folder = SITE if link.startswith("/") else SITE / page.parent
    target = (folder / link.lstrip("/")).resolve().relative_to(SITE)
    if target.suffix in (".html", ".ipynb"):
        new = markdown_path(nbpath2html(target))
    else:
        is_output = target.parent.name == "figure-commonmark"
        new = DOCS / "images" / (f"{page.stem}-{target.name}" if is_output else target.name)
        new.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SITE / target, new)
    relative = Path(os.path.relpath(new, markdown_path(page).parent))
    return relative.as_posix() + mark + github_anchor(anchor)


def image_file(encoded: str, page: Path) -> str:
    "A link to a file with an image that was inline on `page`, since GitHub shows no such images."
    content = base64.b64decode(encoded)
    file = DOCS / "images" / f"{page.stem}-{hashlib.sha256(content).hexdigest()[:8]}.png"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return Path(os.path.relpath(file, markdown_path(page).parent)).as_posix()


def write_markdown(notebook: Path) -> None:
    "Copy a notebook's Markdown twin out of the site, with the summary that Quarto leaves out."
    page = nbpath2html(notebook)
    path = markdown_path(page)
    text = (SITE / f"{page}.md").read_text("utf-8")
    text = SOURCE_LINK.sub("", text.partition("DO NOT EDIT! -->")[2]).strip()
    text = CODE_OR_LINK.sub(lambda found: relink(found[2], page) if found[2] else found[0], text)
    text = INLINE_PNG.sub(lambda found: image_file(found[1], page), text)
    text = text.replace(' {quarto-postprocess="true"}', "")  # After a table's caption
    text = TABLE_STYLE.sub("", text)
    text, n_folded = FOLDED_SOURCE.subn("", text.replace(" data-fig-alt=", " alt="))
    title = "".join(json.loads((NBS / notebook).read_text("utf-8"))["cells"][0]["source"])
    if n_folded:
        link = Path(os.path.relpath(NBS / notebook, path.parent)).as_posix()
        title += f"\n\n[The notebook]({link}) has this page with its source code."
    notice = f"<!-- Generated from nbs/{notebook.as_posix()} by make docs. -->"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{notice}\n\n{title}\n\n{text}\n", "utf-8")


def main() -> None:
    pages = [page for page in SITE.rglob("*.html") if "site_libs" not in page.parts]
    for page in pages:
        settle_source_links(page)
    shutil.rmtree(DOCS, ignore_errors=True)
    for notebook in set(notebooks()) - set(internal()):
        write_markdown(notebook)
    if broken := broken_links([*pages, ROOT / "README.md", *DOCS.rglob("*.md")]):
        raise SystemExit("\n".join(["These links are broken:", *broken]))


if __name__ == "__main__":
    main()
