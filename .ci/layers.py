"""Fails if source files import each other in a cycle, or a module imports from a later layer."""

import graphlib
import re
import sys
from pathlib import Path

LAYERS = ["key node", "placement", "health", "ring", "request", "router", "analysis config compat"]
LAYER_OF = {module: number for number, layer in enumerate(LAYERS) for module in layer.split()}


def expand(tree):
    """Each path in a `use` tree."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        paths = ",".join(group[1] + item for item in group[2].split(",") if item)
        tree = tree[: group.start()] + paths + tree[group.end() :]
    return [path.split("::") for path in tree.split(",")]


def imports(root):
    """For each module, as a tuple of names, the modules that it uses."""
    files = [file for file in root.rglob("*.rs") if "bin" not in file.relative_to(root).parts]
    modules = {
        tuple(name for name in file.relative_to(root).with_suffix("").parts if name not in ("mod", "lib", "main")): file
        for file in files
    }
    graph = {module: set() for module in modules}
    for module, file in modules.items():
        code = re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]")[0])
        trees = re.findall(r"\buse ([^;]*);", code) + re.findall(r"\b(?:crate|super)(?:::\w+)+", code)
        for path in (path for tree in trees for path in expand(re.sub(r" as \w+|\s", "", tree))):
            if path[0] not in ("crate", "super") and (*module, path[0]) not in modules:
                continue
            target = () if path[0] == "crate" else module
            for name in path:
                target = target[:-1] if name == "super" else (*target, name) if (*target, name) in modules else target
            # A module's own parts may use what it declares.
            if target != module[: len(target)]:
                graph[module].add(target)
    return graph


for root in ["src", "src/bin/ketama", "pingora/src/bin/ketama-proxy", "tower/src"]:
    graph = imports(Path(root))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as cycle:
        sys.exit(f"{root}: an import cycle: {' <- '.join('::'.join(module) for module in cycle.args[1])}")
    for module, used in graph.items() if root == "src" else []:
        for other in used:
            if module and LAYER_OF.get(other[0], 0) > LAYER_OF.get(module[0], 0):
                sys.exit(f"{'::'.join(module)} imports {'::'.join(other)}, from a later layer")
