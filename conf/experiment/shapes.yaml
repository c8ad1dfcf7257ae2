# @package _global_
# Does a model's kernel still work when the shapes change? The whole built-in suite, both ways.
defaults:
  - /problems: builtin
  - /variants: [original, popcorn]
  - _self_

samples: 3
