"""An outside coding agent plays an episode: a confined program that can reach only our gateway.

`programs` makes its command, `process` starts that in a `workspace`, and `gateway` serves its requests, in
each of the `dialects`. `episode` ties them together.
"""
