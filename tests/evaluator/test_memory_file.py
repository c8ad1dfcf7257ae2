import os

import pytest

from kernelsweep.evaluator.isolation.memory_file import memory_file


def test_a_fixed_size_cannot_be_changed_but_the_contents_can():
    with open(memory_file("test", fixed_size=8), "r+b", buffering=0) as file:
        file.write(b"12345678")
        for size in (4, 16):
            with pytest.raises(PermissionError):
                file.truncate(size)
        assert os.pread(file.fileno(), 99, 0) == b"12345678"


def test_any_other_grows_and_is_not_left_to_a_program_that_we_start():
    with open(memory_file("test"), "w+b", buffering=0) as file:
        assert file.write(b"123") == 3
        assert not os.get_inheritable(file.fileno())
