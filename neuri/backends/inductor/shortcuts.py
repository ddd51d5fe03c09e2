"""Skipping Python work in torch.compile that does not change the code that it generates."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

from neuri.backends.inductor.patching import replaced

# By module. A version of PyTorch that lacks one of them goes without.
_SETTINGS: dict[str, dict[str, Any]] = {"torch._dynamo.config": {"run_gc_after_compile": False}}
_NO_CACHES: dict[str, dict[str, Any]] = {
    "torch._inductor.config": {"fx_graph_cache": False},
    "torch._functorch.config": {"enable_autograd_cache": False},
}
# A compile makes many objects, and most of them last until it ends.
_GC_THRESHOLD = 200_000


def _is_linear(expression: Any) -> bool:
    """Whether it is a sum of integer multiples of symbols, quotients and remainders."""
    terms = expression.args if expression.is_Add else (expression,)
    pairs = (term.as_coeff_Mul() for term in terms)
    return all(factor.is_Integer and _is_irreducible(rest) for factor, rest in pairs)


def _is_irreducible(term: Any) -> bool:
    if type(term).__name__ in ("FloorDiv", "ModularIndexing"):
        return all(map(_is_linear, term.args))
    return bool(term.is_Symbol or term.is_Integer)


@cache
def _quick_sympy() -> ModuleType:
    """Return a copy of SymPy whose `simplify` remembers, and leaves a linear index as it is."""
    import sympy

    remembered = lru_cache(maxsize=4096, typed=True)(sympy.simplify)

    def simplify(expression: Any, **options: Any) -> Any:
        if options or not isinstance(expression, sympy.Expr):
            return sympy.simplify(expression, **options)
        return expression if _is_linear(expression) else remembered(expression)

    module = ModuleType("sympy")
    vars(module).update(vars(sympy), simplify=simplify)
    return module


def _once(initialise: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap the `__init__` of a singleton, which Python calls again each time it is asked for."""
    done = False

    def initialise_once(self: Any) -> None:
        nonlocal done
        if not done:
            initialise(self)
            done = True

    return initialise_once


def _lookup(module: str, *names: str) -> Any:
    """Return something of a module that is loaded, or None."""
    found = sys.modules.get(module)
    for name in names:
        found = getattr(found, name, None)
    return found


def _replacements() -> Iterator[tuple[Any, str, Any]]:
    if _lookup("torch._inductor.sizevars", "sympy"):
        yield _lookup("torch._inductor.sizevars"), "sympy", _quick_sympy()
    handler = _lookup("torch._inductor.dtype_propagation", "DtypePropagationOpsHandler")
    if hasattr(handler, "_instance"):
        yield handler, "__init__", _once(handler.__init__)


@contextmanager
def shortcuts(keeps_caches: bool) -> Iterator[None]:
    """Take every shortcut that this version of PyTorch allows."""
    with ExitStack() as stack:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_GC_THRESHOLD)
        for module, settings in (_SETTINGS | ({} if keeps_caches else _NO_CACHES)).items():
            config = _lookup(module)
            known = {name: value for name, value in settings.items() if hasattr(config, name)}
            if known:
                stack.enter_context(config.patch(known))
        for replacement in _replacements():
            stack.enter_context(replaced(*replacement))
        yield
