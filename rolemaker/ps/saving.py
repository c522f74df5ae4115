"""A client's part in writing a checkpoint."""

import functools
from pathlib import Path

from rolemaker.collectives.point_to_point import Work
from rolemaker.errors import ConfigError, RoleMakerError
from rolemaker.ps import checkpoint, checkpoint_folder
from rolemaker.ps.dispatch import Dispatcher
from rolemaker.ps.extra import Extra
from rolemaker.ps.manifest import Manifest


def save(dispatcher: Dispatcher, work: Work, folder: Path, extra: Extra) -> None:
    issuing = dispatcher.issuing

    def write(draft: checkpoint_folder.Draft, extra_entry: dict[str, object]) -> None:
        written = dispatcher.ask_in_turn(work, ("write", (str(folder), draft.token))).answers()
        for answer in written:
            if isinstance(answer, OSError):
                raise answer
        steps, tables = zip(*written, strict=True)
        draft.commit(Manifest(steps[0], checkpoint.joined(tables), extra_entry))

    try:
        with issuing.lock, issuing.entry(work.call), checkpoint_folder.saving(folder) as draft:
            extra_entry = extra.write(folder, draft.token, len(dispatcher.servers))
            dispatcher.while_frozen(work, functools.partial(write, draft, extra_entry))
    except OSError as error:
        if isinstance(error, RoleMakerError):
            raise
        raise ConfigError(
            f"No checkpoint was saved in {folder} ({error}); any earlier one is whole. "
            "Give a folder with room, that every server can write to."
        ) from None
