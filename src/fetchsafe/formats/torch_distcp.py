"""Checks a file of a PyTorch distributed checkpoint, which holds one `torch.save` zip for each item, end to end."""

from dataclasses import replace

from fetchsafe.formats import torch_zip, zip_archive
from fetchsafe.formats.base import Inspection
from fetchsafe.formats.problems import Stop, too_large
from fetchsafe.formats.reading import FileBytes

MAX_ITEMS = 20_000


def check(file: FileBytes, found: Inspection) -> None:
    """Goes backwards, since only a zip's end says where it starts."""
    end = file.size
    for _ in range(MAX_ITEMS):
        start = zip_archive.start_of_last_archive(file.window(0, end))
        if start is None:
            if end == file.size:
                raise Stop(file.without_ending("the last item"))
            raise Stop(file.unreadable(max(0, end - 16), "the end of an item"))
        item = Inspection()
        try:
            torch_zip.check(file.window(start, end), item)
        except Stop as stop:
            item.problems.append(stop.problem)
        if item.problems:
            # Offsets and sizes inside an item say nothing of the file.
            worst = max(item.problems, key=lambda problem: problem.damage)
            detail = f"in the item at offset {start:,}: {worst.detail}"
            problem = replace(worst, detail=detail, offset=start, expected_size=None)
            if problem.damage or problem.kind == "too-large":
                raise Stop(problem)
            found.problems = [problem]
        if not (end := start):
            return
    raise Stop(too_large(f"over {MAX_ITEMS:,} items"))
