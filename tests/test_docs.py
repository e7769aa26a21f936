import json
import re
from pathlib import Path

import spotfield as sf

ROOT = Path(__file__).parents[1]
PUBLIC = {
    f"{module}.{name}"
    for module in ("pp", "tl", "get", "metrics", "pl", "io", "datasets")
    for name in getattr(sf, module).__all__
}


def test_the_api_page_lists_exactly_the_public_functions():
    assert set(re.findall(r"^   (\w+\.\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)) == PUBLIC


def test_pages_mention_only_functions_that_exist():
    text = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert set(re.findall(r"(?:~spotfield|\bsf)\.((?:pp|tl|get|metrics|pl|io|datasets)\.\w+)", text)) <= PUBLIC


def test_tutorials_are_stored_without_outputs():
    notebooks = [json.loads(path.read_text("utf-8")) for path in (ROOT / "tutorials").glob("*.ipynb")]
    assert notebooks
    assert not any(cell.get("outputs") for notebook in notebooks for cell in notebook["cells"])
