"""One append-only file of events for each episode. Everything else in a run's results derives from these."""

import os
from pathlib import Path

from kernelsweep.agents.events import Event, Finished, dump_event, load_event
from kernelsweep.evaluator.files import sync_folder, write_atomically


class Journals:
    """Reading needs no lock. Appends to different episodes may come from different threads."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sound: set[str] = set()

    def path(self, episode_id: str) -> Path:
        return self.folder / f"{episode_id}.jsonl"

    def size(self, episode_id: str) -> int:
        try:
            return os.stat(f"{self.folder}/{episode_id}.jsonl").st_size
        except FileNotFoundError:
            return 0

    def read(self, episode_id: str) -> list[Event]:
        return [event for event, _ in _sound_lines(self._bytes(episode_id))]

    def append(self, episode_id: str, event: Event) -> int:
        """Returns the journal's new size, once the event is on disk."""
        fresh = episode_id not in self._sound
        if fresh:
            self._repair(episode_id)
        self._sound.discard(episode_id)  # a write that fails may leave half a line
        with open(self.path(episode_id), "ab") as file:
            file.write(dump_event(event) + b"\n")
            file.flush()
            os.fdatasync(file.fileno())
            size = file.tell()
        if fresh:
            sync_folder(self.folder)
        self._sound.add(episode_id)
        return size

    def _bytes(self, episode_id: str) -> bytes:
        try:
            return self.path(episode_id).read_bytes()
        except FileNotFoundError:
            return b""

    def _repair(self, episode_id: str) -> None:
        self.folder.mkdir(exist_ok=True)
        data = self._bytes(episode_id)
        sound = b"".join(line + b"\n" for _, line in _sound_lines(data))
        if sound == data:
            return
        path = self.path(episode_id)
        if data.startswith(sound) and b"\n" not in data[len(sound) :]:
            os.truncate(path, len(sound))  # a torn tail, which nothing was ever done with
            return
        if sound != data + b"\n":
            write_atomically(path.with_suffix(".damaged"), data)
        write_atomically(path, sound)


def _sound_lines(data: bytes) -> list[tuple[Event, bytes]]:
    """An episode cannot go on across a gap, so damage cuts it short. A verdict beyond the damage stands."""
    lines: list[tuple[Event, bytes]] = []
    first_gap = None
    for line in data.split(b"\n"):
        try:
            lines += [(load_event(line), line)] if line.strip() else []
        except ValueError:
            first_gap = len(lines) if first_gap is None else first_gap
    if first_gap is None or any(isinstance(event, Finished) for event, _ in lines):
        return lines
    return lines[:first_gap]
