"""A dependency's code as its file has it, whatever an earlier test has patched in this process."""

import ast
import inspect


def syntax(module, *path):
    """The definition of a function, or of a class's method."""
    node = ast.parse(inspect.getsource(module))
    for name in path:
        node = next(child for child in node.body if getattr(child, "name", None) == name)
    return node


def source(module, *path):
    return ast.unparse(syntax(module, *path))


def function(module, *path, **replacements):
    """That definition, compiled again with its decorators. `replacements` stand for some of the module's globals."""
    namespace = vars(module) | replacements
    exec(compile(ast.Module([syntax(module, *path)], []), module.__file__, "exec"), namespace)
    return namespace[path[-1]]


def is_guarded(definition, call):
    """Whether `call` stands within a `try` of the definition."""
    assert call in ast.unparse(definition)
    blocks = (node.body for node in ast.walk(definition) if isinstance(node, ast.Try))
    return any(call in ast.unparse(statement) for block in blocks for statement in block)
