"""A blend file: read rightly when intact, and loaded or clearly refused when mangled."""

import pytest
from hypothesis import example, given

from support.fuzzing import bounded, mangled, may_refuse
from tokenblend import BlendFileError
from tokenblend.spec.loading import load_spec
from tokenblend.spec.yaml_text import parse_yaml

BLEND = b"""tokenizer: a/b
output_dir: out
outputs: [llmq]
validation: {tokens: 1M}
sources:
- {path: [a], weight: 1}
- {name: n, hf_dataset: c/d, weight: 2}
"""


@bounded
@example(BLEND)
@given(mangled(BLEND))
def test_a_blend_file(tmp_path_factory, data):
    (path := tmp_path_factory.getbasetemp() / "fuzzed.yaml").write_bytes(data)
    with may_refuse(BlendFileError, data, BLEND):
        spec = load_spec(path)
        assert spec.sources
        if data == BLEND:
            assert (spec.blend.tokenizer, spec.blend.output_dir) == ("a/b", str(path.parent / "out"))
            assert list(spec.sources) == ["a", "n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_gives_the_same_values_and_lines(encoding):
    data, lines = parse_yaml("a: é\r\nb: 中\r\n".encode(encoding), "blend.yaml")
    assert (data, lines[("b",)]) == ({"a": "é", "b": "中"}, 2)


def test_a_byte_that_is_not_utf_8_is_located():
    with pytest.raises(BlendFileError, match="line 2: this is not UTF-8"):
        parse_yaml(b"\xef\xbb\xbfa: 1\n\xe9: 2\n", "blend.yaml")
