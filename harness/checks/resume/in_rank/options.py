"""Reads from a script's source which arguments may make it resume."""

import ast
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from harness.checks.resume.records import PATH, ResumeOption
from harness.evidence.position import is_users

_EXPLICIT = re.compile(
    r"(auto_?|from_)?(resume|restore|continue)(_?(from|training|train|path|file|dir|ckpt|checkpoint|run|model|state))*"
)
_IMPLICIT = re.compile(r"load(_?(from|path|dir|ckpt|checkpoint))*|(ckpt|checkpoint|snapshot)(_(path|file))?")
_MENTIONED = re.compile(rb"resume|restore|continue_|ckpt|checkpoint|snapshot|--load")


def find_options() -> list[ResumeOption]:
    """Returns the likeliest first. Each is only a guess, until the script is seen to read its checkpoint.

    A declared option counts, such as `--resume`. So does a setting that is compared with the word, as in
    `init_from == "resume"`, or `args.resume == "latest"`. Failing those, so does a setting that the script reads, such
    as `args.resume_from_checkpoint`, since a library may have declared it.
    """
    trees = list(_users_sources())
    nodes = [node for tree in trees for node in ast.walk(tree)]
    found = [option for node in nodes for option in (*_declared(node), *_compared(node))]
    if not any(option.is_explicit for option in found):
        found += [option for node in nodes for option in _read(node, uses_hydra="hydra" in sys.modules)]
    flags = [one for one in found if one.is_explicit and not one.takes_path]
    paths = [one for one in found if not one.is_explicit]
    found += [ResumeOption(words=[*flag.words, *path.words], is_explicit=True) for flag in flags for path in paths]
    unique = {tuple(option.words): option for option in found}
    return sorted(unique.values(), key=lambda option: not option.is_explicit)


def _users_sources() -> Iterator[ast.AST]:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    for path in dict.fromkeys(one for one in files if isinstance(one, str) and one.endswith(".py") and is_users(one)):
        with suppress(OSError, SyntaxError):
            if _MENTIONED.search(source := Path(path).read_bytes()):
                yield ast.parse(source)


def _declared(node: ast.AST) -> Iterator[ResumeOption]:
    if not (isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("add_argument", "option"))):
        return
    settings = {keyword.arg: ast.unparse(keyword.value) for keyword in node.keywords}
    for name in (one.value for one in node.args if isinstance(one, ast.Constant) and isinstance(one.value, str)):
        key = name.lstrip("-").replace("-", "_").lower()
        if not name.startswith("--") or "false" in settings.get("action", ""):
            continue
        is_flag = "action" in settings or "is_flag" in settings
        if settings.get("type") == "int":  # a switch, as in `--from_resume 1`
            if _EXPLICIT.fullmatch(key) and settings.get("default") == "0":
                yield ResumeOption(words=[name, "1"], is_explicit=True)
        elif _EXPLICIT.fullmatch(key):
            # With nargs="?" and the default False, a value is a path, and the bare option means the latest checkpoint.
            is_boolean = "bool" in settings.get("type", "") or (
                settings.get("default") == "False" and "nargs" not in settings
            )
            yield ResumeOption(words=[name] if is_flag else [name, "True" if is_boolean else PATH], is_explicit=True)
        elif _IMPLICIT.fullmatch(key) and not is_flag and settings.get("default", "None") in ("None", "''"):
            yield ResumeOption(words=[name, PATH], is_explicit=False)


def _compared(node: ast.AST) -> Iterator[ResumeOption]:
    match node:
        case ast.Compare(left=ast.Name(id=name) | ast.Attribute(attr=name), comparators=[ast.Constant(value="resume")]):
            yield ResumeOption(words=[f"--{name}=resume"], is_explicit=True)
        case ast.Compare(left=ast.Attribute(attr=name), comparators=[ast.Constant(value="latest" | "auto" as word)]):
            if _EXPLICIT.fullmatch(name):
                yield ResumeOption(words=[f"--{name}={word}"], is_explicit=True)


def _read(node: ast.AST, uses_hydra: bool) -> Iterator[ResumeOption]:
    match node:
        case ast.Attribute(value=owner, attr=name, ctx=ast.Load()):
            pass
        case ast.Call(func=ast.Attribute(value=owner, attr="get"), args=[ast.Constant(value=str(name)), *_]):
            pass
        case _:
            return
    root, *keys = ast.unparse(owner).removeprefix("self.").split(".")
    if (_EXPLICIT.fullmatch(name) or name == "ckpt_path") and re.search("args|cfg|conf|opt", root):
        words = [f"++{'.'.join([*keys, name])}={PATH}"] if uses_hydra else [f"--{'.'.join([*keys, name])}", PATH]
        yield ResumeOption(words=words, is_explicit=True)
