"""`python gather.py FOLDER` writes the site's sources: the manual, the examples and an API reference.

Files keep their places, so links that work in the repository work there. The navigation is the README's table of pages.
"""

import pkgutil
import re
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ["cute_layout", "ctm_py", "cute_py", "cute_py.kernels", "cute_py.library", "cute_py.host", "cute_sim"]
NAMESPACES = [
    f"ctm_py.{name}"
    for name in (
        "thread",
        "warp",
        "warpgroup",
        "block",
        "cluster",
        "grid",
        "atomic",
        "fence",
        "tma",
        "tmem",
        "math",
        "lazy",
    )
]
LANGUAGES = {".py": "python", ".c": "c"}
EXAMPLES = sorted(
    path for path in (ROOT / "examples").rglob("*") if path.suffix in LANGUAGES and path.stem != "__init__"
)


def contents(caption, pages):
    return f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n" + "\n".join(pages) + "\n```\n"


def with_pages_for_examples(text):
    def page(link):
        return f"]({link[1]}{link[2]}{'.md' if Path(link[2]).suffix else '/index.md'}"

    return re.sub(r"\]\((\.\./|)(examples[\w./]*)", page, text)


def reference(name, described):
    """A class that several modules offer is described in the first."""
    module = pkgutil.resolve_name(name.replace("ctm_py.", "ctm_py:"))
    classes = {own: getattr(module, own) for own in module.__all__ if isinstance(getattr(module, own), type)}
    left_out = ", ".join(own for own, value in classes.items() if value in described)
    described.update(classes.values())
    directive = (
        f".. automodule:: {module.__name__}\n   :members:\n   :undoc-members:\n   :exclude-members: {left_out}\n"
    )
    return f"{name}\n{'=' * len(name)}\n\n{directive}"


def pages():
    readme = (ROOT / "README.md").read_text()
    manual = dict.fromkeys(re.findall(r"\]\((docs/[\w-]+\.md)", readme.partition("## Manual")[2]))
    modules = sorted([*PACKAGES, *NAMESPACES], key=lambda name: PACKAGES.index(name.partition(".")[0]))
    readme += contents("Manual", [*manual, "support_matrix.md"]) + contents(
        "API reference", [f"api/{m}" for m in modules]
    )
    yield "index.md", with_pages_for_examples(readme + contents("Examples", ["examples/index"]))
    for path in (ROOT / "support_matrix.md", *(ROOT / "docs").glob("*.md")):
        yield path.relative_to(ROOT), with_pages_for_examples(path.read_text()).replace("../README.md", "../index.md")
    described = set()
    for name in modules:
        yield f"api/{name}.rst", reference(name, described)
    for path in EXAMPLES:
        yield f"{path.relative_to(ROOT)}.md", f"# {path.name}\n\n````{LANGUAGES[path.suffix]}\n{path.read_text()}````\n"
    for folder in {path.parent for path in EXAMPLES}:
        own = [f"{path.name}.md" for path in EXAMPLES if path.parent == folder]
        own += sorted({f"{path.parent.name}/index" for path in EXAMPLES if path.parent.parent == folder})
        yield (
            f"{folder.relative_to(ROOT)}/index.md",
            f"# {folder.name}\n\n```{{toctree}}\n" + "\n".join(own) + "\n```\n",
        )


def main(folder):
    shutil.copytree(ROOT / "docs" / "images", folder / "docs" / "images")  # which refuses a folder that is in use
    for name, text in pages():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
