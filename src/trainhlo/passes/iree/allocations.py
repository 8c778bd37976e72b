"""Makes a module take its memory from the device's allocator, where IREE would use the pool of its threaded CPU queue.

Of the slabs that are freed together, that pool remembers one, so a step leaks the others: 57 MiB a call for a small
GPT. Handing IREE a scratch buffer (`iree.abi.transients`) is no cure. The results still come from the pool, and in a
loop two values get the same place.
"""

import re

_VALUE = rb"%[\w#$.-]+"
_PLACE = rb"(?P<place>on\(#[^()]*\) )?(?:await\((?P<after>" + _VALUE + rb")\) =>|:)? ?"
_TYPE = rb"(?P<type>!stream\.resource<\w+>\{" + _VALUE + rb"\}) => !stream\.timepoint"
_ALLOCA = re.compile(
    rb"(?P<buffer>%\w+), (?P<done>%\w+) = stream\.resource\.alloca uninitialized (?:indeterminate )?" + _PLACE + _TYPE
)
_DEALLOCA = re.compile(rb"(?P<done>%\w+) = stream\.resource\.dealloca (?:origin )?" + _PLACE + _VALUE + rb" : " + _TYPE)


def without_pool(text: bytes) -> bytes:
    """Rewrite a module in IREE's `stream` dialect. A buffer is then freed when its last user has ended."""

    def allocate(op: re.Match[bytes]) -> bytes:
        alloc = b"%s = stream.resource.alloc uninitialized %s: %s" % (op["buffer"], op["place"] or b"", op["type"])
        return alloc + b"\n" + _only_waiting(op)

    return _DEALLOCA.sub(_only_waiting, _ALLOCA.sub(allocate, text))


def _only_waiting(op: re.Match[bytes]) -> bytes:
    wait = b"join max(%s)" % op["after"] if op["after"] else b"immediate"
    return b"%s = stream.timepoint.%s => !stream.timepoint" % (op["done"], wait)
