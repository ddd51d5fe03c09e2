"""Refusing a pickle that would cost far more than its size to load, whatever it may name."""

import pickle
import pickletools

# Hashing a tuple recurses in C, and visits a shared part once for each use.
_HEAVIEST_TUPLE = 10_000


def validate(data: bytes) -> None:
    """Raise UnpicklingError for a costly pickle, by simulating its stack with object weights."""
    stack, marks, memo = list[int](), list[int](), dict[int, int]()
    try:
        for count, (code, argument, _) in enumerate(pickletools.genops(data)):
            name, before = code.name, code.stack_before
            if name == "MARK":
                marks.append(len(stack))
            elif name == "MEMOIZE" or name.endswith("PUT"):
                # The unpickler allocates a slot for every lower key.
                if (key := len(memo) if argument is None else int(argument)) > count:
                    raise ValueError("a number in its memo is out of range")
                memo[key] = stack[-1]
            elif name.endswith("GET"):
                stack.append(memo[int(argument or 0)])
            elif name == "POP" or name.startswith("EXT"):
                raise ValueError(f"it uses {name}")
            else:
                is_marked = pickletools.markobject in before
                below = before.index(pickletools.markobject) if is_marked else len(before)
                start = (marks.pop() if is_marked else len(stack)) - below
                taken, is_tuple = stack[start:], name.startswith(("TUPLE", "FROZENSET"))
                weight = 1 + sum(taken) if is_tuple else max(taken, default=1)
                if weight > _HEAVIEST_TUPLE:
                    raise ValueError("it is nested too deeply")
                stack[start:] = [weight] * len(code.stack_after)
    except (LookupError, ValueError) as error:
        raise pickle.UnpicklingError(f"it is not a plain pickle ({error})") from error
