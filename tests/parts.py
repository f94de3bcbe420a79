"""The parts that docs/adding-a-model.md teaches, so that the tests check that very code."""

import ast
import re
from pathlib import Path

_PAGE = (Path(__file__).parents[1] / "docs" / "adding-a-model.md").read_text()
_samples = ast.parse("\n".join(re.findall(r"```python\n(.*?)```", _PAGE, re.DOTALL)))
_samples.body = [node for node in _samples.body if not isinstance(node, ast.Assign | ast.Expr)]
exec(compile(_samples, "adding-a-model.md", "exec"))
