"""Holds the files of codes to the source, both ways. A code is a word given to anything named `code` or `reason`."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

from harness.checks.catalog import CHECKS
from harness.codes import SHARED, by_check

ROOT = Path(__file__).parents[2]
SOURCES = {path.relative_to(ROOT): path.read_text(encoding="utf-8") for path in ROOT.glob("harness/**/*.py")}
SECTIONS = {check: set(codes) for check, codes in by_check().items()}


def signatures(tree):
    """The names of the positional parameters of each function, method and class."""
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            found[node.name] = [one.arg for one in node.args.args if one.arg != "self"]
        elif isinstance(node, ast.ClassDef):
            fields = [ast.unparse(one.target) for one in node.body if isinstance(one, ast.AnnAssign)]
            methods = signatures(ast.Module(node.body, []))
            found[node.name] = methods.get("__init__", fields)
    return found


def last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def bindings(tree, parameters):
    """Each name in a module, with an expression that it is given."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(callee, args, keywords):
                yield from zip(parameters.get(last_name(callee), ()), args, strict=False)
                yield from ((one.arg, one.value) for one in keywords)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                yield from zip(map(last_name, targets), values, strict=False)
            case ast.Assign([ast.Tuple([target, *_]) | target], value) | ast.AnnAssign(target, _, value):
                yield last_name(target), value
            case ast.Dict(keys, values):
                yield from (
                    (key.value, one) for key, one in zip(keys, values, strict=True) if isinstance(key, ast.Constant)
                )


def indirect_codes(tree):
    """The expressions that become a code by a way that `bindings` cannot follow."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name("LOSSES")], ast.Dict(keys)):  # of `resume`
                yield from keys
            case ast.FunctionDef("failure"):  # of `liveness`
                yield from (one.value for one in ast.walk(node) if isinstance(one, ast.Return))
            case ast.ClassDef(bases=[ast.Name("Unverified")]):
                calls = (one for one in ast.walk(node) if isinstance(one, ast.Call))
                yield from (call.args[0] for call in calls if last_name(call.func) == "__init__")


def codes_in(tree, parameters):
    given = defaultdict(list)
    for name, value in bindings(tree, parameters | signatures(tree)):
        given[name].append(value)
    pending = [*given.pop("code", ()), *given.pop("reason", ()), *indirect_codes(tree)]
    while pending:
        match node := pending.pop():
            case ast.Constant(str(text)) if text and " " not in text:
                yield text
            case ast.JoinedStr() if " " not in ast.unparse(node):
                yield ast.unparse(node)  # no row can match it, so write such codes out
            case ast.Name(name):
                pending += given.pop(name, ())
            case ast.IfExp(_, one, other):
                pending += [one, other]
            case ast.BoolOp(_, values) | ast.Dict(_, values):
                pending += values
            case ast.Subscript(first) | ast.Tuple([first, *_]) | ast.List([first, *_]):
                pending.append(first)


def codes_by_section(sources):
    """Under the check whose folder has them, and under None if no single check does."""
    trees = {path: ast.parse(source) for path, source in sources.items()}
    every = (signature for tree in trees.values() for signature in signatures(tree).items())
    public = {name: names for name, names in every if name[0] != "_" and {"code", "reason"} & set(names)}
    found = defaultdict(set)
    for path, tree in trees.items():
        owner = Path(path.parts[2]).stem if path.parts[1] == "checks" else None
        found[owner if owner in SECTIONS else None].update(codes_in(tree, public))
    return found


def undocumented(codes):
    def listed(section):
        return SECTIONS[section] | SECTIONS[SHARED] if section else set().union(*SECTIONS.values())

    return {(section, code) for section in codes for code in codes[section] - listed(section)}


@pytest.fixture(scope="module")
def codes():
    return codes_by_section(SOURCES)


def test_every_check_has_its_codes():
    assert set(CHECKS) - set(SECTIONS) == set()


def test_every_code_in_the_source_is_explained(codes):
    assert undocumented(codes) == set()


def test_every_explained_code_is_in_the_source(codes):
    def written(section):
        return set().union(*codes.values()) if section == SHARED else codes.get(section, set()) | codes[None]

    assert {(section, code) for section in SECTIONS for code in SECTIONS[section] - written(section)} == set()


PLANTED = """
_TABLE = {"kind": ("in_a_table", "and its message")}

def _helper(message, code):
    return Finding(code=code, message=message)

def judge(kind, finding):
    Finding(code="by_keyword" if kind else "in_a_branch")
    Finding(code=f"built_{kind}")
    _helper("message", "through_a_helper")
    code, message = _TABLE[kind]
    finding.code, finding.severity = "assigned", "warning"
    skipped("straggler", "only another check's section lists this one")
    raise Unverified("in_an_exception", "message")
"""


def test_planted_codes_are_noticed(codes):
    planted = codes_by_section(SOURCES | {Path("harness/checks/finite/planted.py"): PLANTED})
    missing = undocumented(planted) - undocumented(codes)
    plain = ["in_a_table", "by_keyword", "in_a_branch", "through_a_helper", "assigned", "straggler", "in_an_exception"]
    assert missing == {("finite", code) for code in [*plain, "f'built_{kind}'"]}
