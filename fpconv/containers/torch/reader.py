"""A PyTorch file as a Checkpoint."""

from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from fpconv.containers.base import Checkpoint, ReadOptions
from fpconv.containers.torch.archive import Archive, load, storages_in
from fpconv.containers.torch.choice import WHOLE_TREE
from fpconv.containers.torch.leaves import may_hold_floats
from fpconv.containers.torch.limits import explained
from fpconv.containers.torch.naming import Contents, contents_of
from fpconv.containers.torch.pickles import DICT, Node, sequence
from fpconv.containers.torch.records import Source
from fpconv.containers.torch.script import state_names
from fpconv.containers.torch.tree import Tree
from fpconv.core.errors import some_of
from fpconv.core.gates import Unread
from fpconv.storage.positional import Reader


class Origin(NamedTuple):
    archive: Archive
    contents: Contents


def read(path: Path, options: ReadOptions) -> Checkpoint:
    with closing(Reader(path)) as file, explained(path):
        source = Source(path, file.read_into)
        archive = load(source, 0, size := path.stat().st_size, to_edit=not options.flat)
        contents = contents_of(path, size, Tree(state_names(archive.code)), _root(archive), options)
    if options.key in (None, WHOLE_TREE):
        # A tensor may also be a dict's key, or be handed to a function and be in no container.
        floats = {s.record: None for s in storages_in(archive.pickle) if may_hold_floats(s)}
        contents.unread += (
            Unread(f"storage {record.name}", "no tensor with a name uses it", options.flat)
            for record in floats
            if record.size and record not in contents.records
        )
    if options.flat and archive.constants:
        names = (tensor.name for tensor in contents.leaves)
        if constants := some_of(name for name in names if name.startswith("CONSTANTS.")):
            contents.warnings.append(
                f"TorchScript's constants are only numbered ({constants}), so load_state_dict "
                "will not know them; if the module was frozen, use the one from before"
            )
    bands = contents.bands

    def release() -> None:
        file.close()
        source.release()
        bands.clear()

    return Checkpoint(
        path,
        "torch",
        list(contents.leaves),
        {"format": "pt"},
        contents.warnings,
        origin=None if options.flat else Origin(archive, contents),
        release=release,
        verify=source.verify,
        unread=contents.unread,
        dropped=contents.dropped,
    )


def _root(archive: Archive) -> Any:
    """TorchScript's code has tensors of its own: all the weights, once a module is frozen."""
    root = archive.pickle.root
    if archive.constants and isinstance(root, Node) and isinstance(root.state, Node):
        values = sequence(archive.constants.root)
        constants = Node(DICT, pairs=[(f"c{index}", value) for index, value in enumerate(values)])
        root.state.add_pairs([("CONSTANTS", constants)])  # as the code calls them
    return root
