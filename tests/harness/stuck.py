"""Lines of native code that run for hours, and that no interrupt reaches."""

HOLDS_THE_GIL = "sum(range(10**12))"
FREES_THE_GIL = "__import__('hashlib').pbkdf2_hmac('sha1', b'a', b'b', 2**31 - 1)"
