"""Reading torch.compile's error messages."""

import re

DTYPE_NAMES = r"\b((Complex)?(Half|Float|Double)|BFloat16|complex\d+|Byte|Char|Short|Int|Long)\b"
_REFUSAL = re.compile(r"does not yet handle|as_strided\(\) is non-compositional")
_WRAPPERS = re.compile(r"^(BackendCompilerFailed: backend='\w+' raised: |InductorError: )+")
# The exception's `repr` follows the call that raised it.
_FAKE_TENSOR_ERROR = re.compile(r"fake tensors: .*?\): got (\w+)\(['\"]?(.*?)(\\n|['\"]?\)$)", re.M)
# FX adds this to a message, on the same line if the message is empty.
_NODE = re.compile(r": While executing %.*")
_WRONG_META = re.compile(r"expected size .*\nError in op: torch\.ops\.(\S+)")


def is_refusal(message: str) -> bool:
    """Whether it declines a program on purpose, though not with NotImplementedError."""
    return bool(_REFUSAL.search(message))


def first_line(message: str) -> str:
    """Return the first line that says something, which for C++ is the compiler's first error."""
    lines = [line for line in message.splitlines() if line.strip()]
    if "C++ compile error" in lines[0]:
        lines = [line.partition(": error: ")[2] for line in lines if ": error: " in line] or lines
        return f"C++ compile error: {lines[0]}"
    return " ".join(lines[:2]) if lines[0].endswith("raised:") else lines[0]


def innermost(message: str) -> str:
    """Return the error itself, without the words of the exceptions that wrap it."""
    if inner := _FAKE_TENSOR_ERROR.search(message):
        return f"{inner[1]}: {inner[2]} (on fake tensors)"
    if operator := _WRONG_META.search(message):
        return f"{operator[1]} has other sizes or strides than its meta kernel says"
    return _NODE.sub("", _WRAPPERS.sub("", first_line(message)))
