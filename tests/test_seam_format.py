"""A new format is one module and one line of the table of formats. This file stands in for that module."""

import json
import sys

import numpy as np
import pytest
from pydantic.fields import FieldInfo

from support import expected_ids, texts
from tokenblend.errors import BlendFileError
from tokenblend.export.formats.format import ExportFormat
from tokenblend.fs.checksums import sum_of_stream
from tokenblend.fs.folder import Folder
from tokenblend.spec.loading import load_spec
from tokenblend.spec.model import Blend
from tokenblend.spec.outputs import ExportOptions, Outputs
from tokenblend.store.exports import Shard
from tokenblend.store.prefixes import Document
from tokenblend.tools.args import arguments_for
from tokenblend.tools.copy import copy
from tokenblend.tools.gc_names import own_files
from tokenblend.tools.inspect import inspect
from tokenblend.tools.verify import verify


class IdLines(ExportFormat[ExportOptions]):
    """A JSON line of ids for each document."""

    suffix = ".ids"
    marks_documents = True

    def write(self, export, extent, rows):
        name = f"{export.split}-{extent.number:05d}.ids"
        with export.folder.writing(name) as file:
            for batch, _ in rows:
                for ids in np.split(batch.ids, batch.bounds[1:-1]):
                    file.write(json.dumps(ids.tolist()).encode() + b"\n")
            return Shard(name, export.split, extent.tokens, sum_of_stream(file))

    @staticmethod
    def read(path, file, size_bytes):
        documents = [Document(np.array(json.loads(line))) for line in file]
        return sum(len(document.ids) for document in documents), iter(documents)

    def trainer_arguments(self, export):
        return f"--data {export.version}/id_lines"


FORMAT = IdLines


def rebuild_models():
    Outputs.model_rebuild(force=True)
    Blend.model_rebuild(force=True)


@pytest.fixture(autouse=True)
def in_the_table():
    """As if this were export/formats/id_lines.py, and `Outputs` had `id_lines: ExportOptions | None = None`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tokenblend.export.formats.id_lines", sys.modules[__name__])
        patch.setitem(Outputs.model_fields, "id_lines", FieldInfo.from_annotated_attribute(ExportOptions | None, None))
        rebuild_models()
        yield
    rebuild_models()


def documents_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_blend_is_written_in_it_and_the_tools_know_it(project):
    train, valid = texts(40), texts(5, "held")
    source = {"path": project.write("a.jsonl", train), "validation": {"path": project.write("v.jsonl", valid)}}
    result = project.run(source, outputs=["id_lines"])
    version = (project.out / "current").resolve()
    folder = version / "id_lines"

    assert sorted(file.name for file in folder.iterdir()) == ["train-00000.ids", "valid-00000.ids"]
    assert sorted(documents_in(folder / "train-00000.ids")) == sorted(expected_ids(train))
    assert sorted(documents_in(folder / "valid-00000.ids")) == sorted(expected_ids(valid))
    assert result.trainer_arguments == arguments_for(str(project.out)).trainer_arguments
    assert result.trainer_arguments == {"id_lines": f"--data {folder}"}
    assert not project.run(source, outputs=["id_lines"]).changed

    assert not verify(str(project.out)).problems
    [inspected] = inspect(str(folder / "train-00000.ids"), 1, None)
    assert (inspected.format, inspected.tokens) == ("id_lines", sum(map(len, expected_ids(train))))
    copy(str(project.out), str(project.root / "copy"))
    assert not verify(str(project.root / "copy")).problems
    for kind, path in (("exports", project.store / "exports"), ("versions", version)):  # or `gc` would leave them
        assert sorted(own_files(Folder(str(path)), kind)) == sorted(Folder(str(path)).files())

    (folder / "train-00001.ids").write_text("[1, 2]\n")
    [problem] = verify(str(project.out)).problems
    assert "train-00001.ids is no part of this version" in problem


def test_a_misspelling_of_its_name_is_corrected(project):
    with pytest.raises(BlendFileError, match=r"unknown key `outputs\.id_line`.*`id_lines`"):
        load_spec(project.blend("a.jsonl", outputs=["id_line"]))
