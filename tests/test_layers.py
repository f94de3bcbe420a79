import ast
from pathlib import Path

import jaxscvi

# From the bottom up. A module may import from its own layer and from those before it.
LAYERS = [
    {"support", "__version__"},
    {"compiler"},
    {"distributions"},
    {"core"},
    {"data"},
    {"evaluate", "saving", "metrics", "pl"},
    {"train", "de", "query", "report"},
    {"model", "datasets"},
    {"bench", "external", "hub"},
    {"__init__"},
    {"cli"},
]


def test_imports_point_down():
    height = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    package = Path(jaxscvi.__file__).parent
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxscvi"):
                for alias in node.names:
                    imported = f"{node.module}.{alias.name}".split(".")[1]
                    assert height[imported] <= height[own], f"{path.name} imports {imported}"


def test_only_public_modules_lie_at_the_top():
    loose = {path.stem for path in Path(jaxscvi.__file__).parent.glob("*.py")}
    assert loose - {"__init__"} <= set(jaxscvi.__all__)
