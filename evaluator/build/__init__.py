"""Turns a submission's `load_inline` calls into libraries, with no GPU held.

`builder` is the entrance. It has `importing/` find out what a submission wants built, and `extensions`
answers each request from the cache, by `fast/` (which splits CUDA files with `splitter/`), or else by
`stock/`. `meta_run/` then compiles JIT kernels ahead of the card.
"""
