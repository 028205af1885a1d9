"""The tokenizer in a version renders conversations as its data was rendered."""

import pytest

from support import SMOL, ids_of

TURNS = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]


def template(mark):
    return (
        "{% for m in messages %}" + mark + " {{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}" + mark + " assistant:\n{% endif %}"
    )


def chat(project, name, **keys):
    return {"path": project.write(f"{name}.jsonl", [{"messages": TURNS}]), "content_field": "messages", **keys}


def rendered(project, **arguments):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(project.out / "current/tokenizer")
    return tokenizer.apply_chat_template(TURNS, return_dict=False, **arguments)


def test_it_has_the_template_of_the_conversations_and_not_that_of_plain_text(project):
    text = {"path": project.write("text.jsonl", ["words"]), "weight": 9, "max_epochs": 100}
    result = project.run(chat(project, "a", chat_template=template("##")), text, chat_template=template("unused"))
    assert [rendered(project)] == ids_of(result.sources[0])
    assert not [warning for warning in result.warnings if "chat template" in warning]


def test_the_sources_template_arguments_are_its_defaults(project):
    text = "  {% macro mark() %}{{ style.mark }}{% endmacro %}\n" + template("{{ mark() }}{{ '!' if loud }}")
    kwargs = {"loud": True, "style": {"mark": "it's \"%}\\é"}}
    result = project.run(chat(project, "a", chat_template=text, chat_template_kwargs=kwargs))
    assert [rendered(project)] == ids_of(result.sources[0]) != [rendered(project, loud=False)]


@pytest.mark.slow
def test_of_several_templates_the_heaviest_is_the_default_and_the_run_names_the_others(project):
    own, other = chat(project, "default"), chat(project, "b", chat_template=template("##"), weight=2)
    result = project.run(own, other, tokenizer=SMOL)
    assert [rendered(project)] == ids_of(result.sources[1]) != ids_of(result.sources[0])
    assert [rendered(project, chat_template="default_")] == ids_of(result.sources[0])
    assert 'chat_template="default_"' in "\n".join(result.warnings)
