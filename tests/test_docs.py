"""The examples in the docs run."""

import re

from conftest import ROOT


def test_every_python_example_passes(project):
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    examples = [code for page in pages for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
    for number, code in enumerate(examples):
        project.write(f"test_example{number}.py", code)
    project.run().check_passed(4)
