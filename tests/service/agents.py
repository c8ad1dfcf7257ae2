"""What the tests of outside agents share."""

import pytest

from kernelsweep.evaluator.isolation.level import containment_level

needs_namespaces = pytest.mark.skipif(
    "namespaces" not in containment_level(), reason="outside agents need namespaces"
)
