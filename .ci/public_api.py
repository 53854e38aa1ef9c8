"""Lists the public API from the pages that `cargo doc` wrote. Takes the crate's folder of pages.

A line that changes or goes after a release breaks somebody's program. For one that is added, run

    cargo doc --no-deps && python3 .ci/public_api.py target/doc/shardtensor >.ci/public-api.txt
"""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
HEADER = re.compile(r'<h([34]) class="code-header">(.*?)</h\1>', re.DOTALL)
# Auto traits that are unstable, or that no program of ours needs.
IGNORED = re.compile(r"\b(Freeze|UnsafeUnpin|Unpin|StructuralPartialEq|(Ref)?UnwindSafe) for ")


def plain(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>", "", markup, flags=re.DOTALL)
    text = html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<div", " <div")))
    return re.sub(r"\( |,? \)", lambda match: match[0].strip(", "), " ".join(text.split()))


def lines(page: str) -> Iterator[str]:
    page = page.split('id="blanket-implementations"')[0]
    yield from map(plain, DECLARATION.findall(page))
    for level, markup in HEADER.findall(page):
        text = plain(markup)
        is_of_trait = level == "3" and " for " in text
        if text.startswith(("pub ", "type ")) or (is_of_trait and not IGNORED.search(text)):
            yield text


def main() -> None:
    folder = Path(sys.argv[1])
    pages = re.findall(r'<li><a href="([^"#]*\.html)">', (folder / "all.html").read_text())
    for page in sorted(set(pages)):
        *modules, file = page.split("/")
        name = "::".join([*modules, file.split(".")[1]])
        for line in sorted(set(lines((folder / page).read_text()))):
            print(f"{name}: {line}")


if __name__ == "__main__":
    main()
