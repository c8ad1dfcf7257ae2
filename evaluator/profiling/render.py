"""A profile as text, the same for a model and for a person. Imports no torch."""

import functools

import jinja2

from kernelsweep.evaluator.records.profile import KernelProfile, Profile

# Smaller changes are seen between two profiles of one kernel.
_NOISE_SHARE, _NOISE_US, _NOISE_POINTS = 0.05, 1.0, 5.0
_LONGEST_NAME = 120
_SHARES = {
    "dram_pct": "DRAM throughput",
    "compute_pct": "compute throughput",
    "occupancy_pct": "occupancy",
    "l1_hit_pct": "L1 hit rate",
    "l2_hit_pct": "L2 hit rate",
    "sector_use_pct": "bytes used of those moved",
    "bank_conflict_pct": "bank conflicts",
}
_COUNTS = {"launches": "launches", "registers": "registers", "shared_memory_bytes": "shared memory bytes"}


def render(profile: Profile, previous: Profile | None = None) -> str:
    text = fill("profile", profile=profile)
    return f"{text}\n\n{describe_change(previous, profile)}" if previous else text


def describe_change(previous: Profile, current: Profile) -> str:
    before = {kernel.name: kernel for kernel in previous.kernels}
    after = {kernel.name: kernel for kernel in current.kernels}
    gone = [kernel for name, kernel in before.items() if name not in after]
    new = [kernel for name, kernel in after.items() if name not in before]
    pairs = [(before[name], kernel) for name, kernel in after.items() if name in before]
    if len(gone) == len(new) == 1:  # most likely one kernel, rewritten under another name
        pairs.append((gone[0], new[0]))
    lines = [f"all kernels: {change}" for change in _time_change(previous.time_us, current.time_us)]
    lines += [f"gone: {short_name(kernel.name)}" for kernel in gone]
    lines += [f"new: {short_name(kernel.name)}" for kernel in new]
    for old, kernel in pairs:
        if changes := _kernel_changes(old, kernel):
            lines.append(f"{short_name(kernel.name)}: {'; '.join(changes)}")
    if not lines:
        return "Since the last profile: no change beyond noise."
    return "\n- ".join(["Since the last profile:", *lines])


def _kernel_changes(old: KernelProfile, new: KernelProfile) -> list[str]:
    changes = _time_change(old.time_us, new.time_us)
    for field, label in {"bottleneck": "bottleneck", **_COUNTS, **_SHARES}.items():
        was, now = getattr(old, field), getattr(new, field)
        if was is None or now is None or was == now:
            continue
        if field not in _SHARES:
            changes.append(f"{label} {was} -> {now}")
        elif abs(now - was) >= _NOISE_POINTS:
            changes.append(f"{label} {was:.0f}% -> {now:.0f}%")
    return changes


def _time_change(was: float | None, now: float | None) -> list[str]:
    if not was or not now or abs(now - was) < max(_NOISE_SHARE * was, _NOISE_US):
        return []
    return [f"{microseconds(was)} -> {microseconds(now)} ({now / was - 1:+.0%})"]


def microseconds(time_us: float) -> str:
    return f"{time_us:,.{1 if time_us < 1000 else 0}f} µs"


def short_name(name: str) -> str:
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."


def fill(template: str, **values: object) -> str:
    return _templates().get_template(f"{template}.txt.j2").render(values).strip()


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "us": microseconds,
        "short": short_name,
        "pct": lambda share: "n/a" if share is None else f"{share:.0f}%",
        "figure": lambda value: "n/a" if value is None else f"{value:,.{0 if value >= 100 else 1}f}",
    }
    return templates
