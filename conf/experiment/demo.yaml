# @package _global_
# The embedded default. The torch.compile baseline is off so that it is quick.
defaults:
  - /models: [careful, repairing, cheating]
  - /problems: demo
  - _self_

evaluator:
  compile_baseline: false
