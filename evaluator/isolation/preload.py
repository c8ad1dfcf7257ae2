"""Imported by the fork server alone: work that every runner would otherwise repeat."""

import contextlib

with contextlib.suppress(ImportError):
    import triton.language  # noqa: F401
    from triton.runtime.cache import triton_key

    triton_key()  # hashes Triton's own files, hundreds of megabytes, and remembers the answer
