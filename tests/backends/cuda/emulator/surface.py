"""Resolves real signatures, and lists the API that the fake CuPy may expose.

With real CuPy, `python -m tests.backends.cuda.emulator.surface` rewrites `surface.txt`.
"""

import ast
import inspect
import pkgutil
import re
from inspect import Parameter, Signature
from pathlib import Path
from types import WrapperDescriptorType

import numpy as np

SURFACE_PATH = Path(__file__).with_name("surface.txt")
_HEADER = "# Written by surface.py: names that CuPy and NumPy share, and the keywords that CuPy takes."
_DOCSTRING_SIGNATURE = re.compile(r"[\w.]+\((.*?)\)(?: -> .*)?")
_C_TYPE_PREFIX = re.compile(r"(^|, )(?:[\w.]+ )+(?=\w)")


class UnresolvedSignatureError(LookupError):
    pass


def _has_parameter_kind(signature, parameter_kind):
    return any(parameter.kind == parameter_kind for parameter in signature.parameters.values())


def _parse_signature(parameter_list):
    """Return the signature for a Python or Cython `parameter_list`, with every default set to None."""
    parameter_list = _C_TYPE_PREFIX.sub(r"\1", parameter_list.replace("\\", ""))
    arguments = ast.parse(f"def function({parameter_list}): ...").body[0].args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    arguments.defaults = [ast.Constant(None)] * len(arguments.defaults)
    arguments.kw_defaults = [default and ast.Constant(None) for default in arguments.kw_defaults]
    return inspect.signature(eval(f"lambda {ast.unparse(arguments)}: None"))


def _list_declared_signatures(function):
    """Return the signatures of `function` from introspection (through `__wrapped__`) and its docstring."""
    try:
        signatures = [inspect.signature(function)]
    except (TypeError, ValueError):
        signatures = []
    # Cython generates the first paragraph; CuPy spells out its **kwargs in the second.
    paragraphs, prefix = (function.__doc__ or "").split("\n\n")[:2], ""
    if isinstance(function, WrapperDescriptorType) and function.__name__ == "__init__":
        # The docstring of an extension type has its constructor's signature, without `self`.
        paragraphs, prefix = (function.__objclass__.__doc__ or "").split("\n")[:1], "self, "
    for paragraph in paragraphs:
        if match := _DOCSTRING_SIGNATURE.fullmatch(paragraph.strip()):
            signatures.append(_parse_signature(prefix + match[1]))
    return signatures


def _list_overridden_methods(name):
    """Return the definitions of the method or constructor `name` in its base classes, in MRO order."""
    owner, method_name = pkgutil.resolve_name(name), "__init__"
    if not inspect.isclass(owner):
        owner_name, _, method_name = name.rpartition(".")
        owner = pkgutil.resolve_name(owner_name)
    base_classes = owner.__mro__[:-1] if inspect.isclass(owner) else ()
    return [getattr(base, method_name) for base in base_classes if method_name in vars(base)][1:]


def resolve_signature(name):
    """Return the signature of the callable with the dotted `name`, without any `**kwargs`.

    If every declared signature has `**kwargs`, it is replaced by the keywords that base classes name.
    Raise `UnresolvedSignatureError` if there is no signature, or only one that forwards its arguments.
    """
    signatures = _list_declared_signatures(pkgutil.resolve_name(name))
    for signature in signatures:
        if not _has_parameter_kind(signature, Parameter.VAR_KEYWORD):
            return signature
    if signatures and not _has_parameter_kind(signatures[0], Parameter.VAR_POSITIONAL):
        *named_parameters, _ = signatures[0].parameters.values()
        parameters = {parameter.name: parameter for parameter in named_parameters}
        for method in _list_overridden_methods(name):
            base_signature = inspect.signature(method)
            for parameter in list(base_signature.parameters.values())[1:]:
                if parameter.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
                    keyword = Parameter(parameter.name, Parameter.KEYWORD_ONLY, default=None)
                    parameters.setdefault(parameter.name, keyword)
            if not _has_parameter_kind(base_signature, Parameter.VAR_KEYWORD):
                break
        if parameters.keys() - {"self"}:
            return Signature(list(parameters.values()))
    raise UnresolvedSignatureError(f"{name} has no explicit signature; got {list(map(str, signatures))}")


def _list_keywords(name):
    """Return the parameter names of `cupy.<name>`, or ["*"] for a class, constant or unresolved function."""
    value = pkgutil.resolve_name(f"cupy.{name}")
    if type(value).__name__ == "ufunc":
        return ["out", "dtype", "casting", "axis", "keepdims"]  # the last two are for `reduce`
    if inspect.isclass(value) or not callable(value):
        return ["*"]
    try:
        return [keyword for keyword in resolve_signature(f"cupy.{name}").parameters if keyword != "self"]
    except UnresolvedSignatureError:
        return ["*"]


def describe_surface(cupy):
    """Return the keywords of every public name that both `cupy` and NumPy define."""
    namespaces = ("", cupy, np), ("linalg.", cupy.linalg, np.linalg), ("ndarray.", cupy.ndarray, np.ndarray)
    return {
        prefix + name: _list_keywords(prefix + name)
        for prefix, cupy_namespace, numpy_namespace in namespaces
        for name in dir(numpy_namespace)
        if name[0] != "_"
        and hasattr(cupy_namespace, name)
        and not inspect.ismodule(getattr(cupy_namespace, name))
    }


if __name__ == "__main__":
    import cupy

    lines = [" ".join([name, *keywords]) for name, keywords in describe_surface(cupy).items()]
    SURFACE_PATH.write_text("\n".join([_HEADER, *lines, ""]))
