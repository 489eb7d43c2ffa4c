"""A vLLM that differs from the installed one by a few lines, as its next release will."""

import shutil

from hybridkv.compat.inspection import installed_source


def edited_vllm(folder, edits):
    """`edits` has (old, new) by module. Returns the folder for PYTHONPATH.

    All that is not on the way to an edited file is a link, so it takes no time and no space.
    """
    source = installed_source()
    root = source.path("vllm").parents[1]
    for module, (old, new) in edits.items():
        original = source.path(module)
        relative = original.relative_to(root)
        for package in reversed(relative.parents[:-1]):
            if (folder / package).is_symlink():
                (folder / package).unlink()
            if not (folder / package).exists():
                (folder / package).mkdir(parents=True)
                for entry in (root / package).iterdir():
                    if entry.name == "__pycache__":
                        shutil.copytree(entry, folder / package / entry.name)
                    else:
                        (folder / package / entry.name).symlink_to(entry)
        assert old in original.read_text()
        (folder / relative).unlink()
        (folder / relative).write_text(original.read_text().replace(old, new))
    return folder


def add_plugin(folder, source):
    """Every vLLM process with `folder` on its PYTHONPATH then calls the `load` in `source`."""
    (info := folder / "changes-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: changes\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nchanges = changes:load\n")
    (folder / "changes.py").write_text(source)
    return folder
