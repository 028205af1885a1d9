"""The work that is done while Prefect starts."""

import pytest

import tokenblend
from support import digest, texts
from support.processes import until
from tokenblend.flows import blend as flow

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("force", [False, True])
def test_the_tasks_take_over_what_was_tokenized_before_the_flow(project, prefect_server, monkeypatch, force):
    monkeypatch.setenv("PREFECT_API_URL", prefect_server)
    data, run_flow_here, published = project.write("a.jsonl", texts(1000)), flow.run_flow_here, []
    alone = project.another("alone").run(data)

    def late(context, *rest):
        until(lambda: context.progress["a"].stage == "tokenized")
        published.append(project.out.exists())
        monkeypatch.setattr("tokenblend.steps.tokenize.Tokenize.make", lambda _: pytest.fail("tokenized twice"))
        return run_flow_here(context, *rest)

    monkeypatch.setattr(flow, "run_flow_here", late)
    result = tokenblend.prepare(project.blend(data), force=force, workers=1)
    assert published == [False] and digest(result) == digest(alone)
    assert result.sources[0].status == "complete" and result.sources[0].chunks_tokenized > 0
